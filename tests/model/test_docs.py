import re
import shlex
from pathlib import Path

import pytest

from ctx2lora.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=[pytest.mark.slow] * ("distill" in code))
    for page in (ROOT / "README.md", ROOT / "docs" / "api.md")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
    if "import " in code
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(code, names)
    assert names["y"].isfinite().all() if "y" in names else capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "command",
    re.findall(r"^\$ ctx2lora (.*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE),
)
def test_command_runs(command, monkeypatch, tmp_path):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    assert main(arguments := shlex.split(command)) == 0
    assert (tmp_path / arguments[-1]).stat().st_size > 1000
