import pytest
from traces import records, write_archive

from ctx2lora.placement import Trace


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    path = write_archive(tmp_path_factory.mktemp("train") / "t.tar.gz", records(24, tokens=30))
    return Trace.load(path, experts=12)


@pytest.fixture(scope="session")
def test(tmp_path_factory):
    path = write_archive(tmp_path_factory.mktemp("test") / "t.tar.gz", records(8, 100, tokens=30))
    return Trace.load(path, experts=12)
