import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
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
