import json
import shutil

import pytest
from record import HERE, RELEASES, relocate


@pytest.fixture
def surfaces():
    return [json.loads((HERE / each / "expected.json").read_text()) for each in RELEASES]


@pytest.fixture(params=RELEASES)
def released(request, tmp_path, monkeypatch):
    """What a release recorded, with a copy of its files as the working folder."""
    folder = shutil.copytree(HERE / request.param, tmp_path / "release")
    relocate(folder, "<folder>", folder)
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_text())
