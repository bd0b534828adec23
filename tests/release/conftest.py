import json
import shutil
from pathlib import Path

import pytest
from record import relocate

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request, tmp_path, monkeypatch):
    """What a release recorded, with a copy of its files as the working folder."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    relocate(folder, "<folder>", folder)
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_text())
