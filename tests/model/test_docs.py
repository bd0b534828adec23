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


COMMANDS = [
    pytest.param(command, marks=[pytest.mark.slow] * (page != "README.md"))
    for page in ("README.md", "docs/benchmarking.md")
    for command in re.findall(r"^\$ ctx2lora (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_runs(command, monkeypatch, tmp_path, capsys):
    for folder in ("benchmarks", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    assert main(arguments := shlex.split(command)) == 0
    assert (tmp_path / arguments[-1]).stat().st_size > 1000
    assert "failed" not in capsys.readouterr().out
