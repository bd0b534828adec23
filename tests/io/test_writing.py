"""Whatever stops a write, what is left is the old, the new, or nothing that reads as either."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctx2lora import Ctx2LoraError
from ctx2lora.io.writing import adding_to, is_half_written, new_folder, write_text

NAMES = ("a", "index", "z")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def save(folder, text):
    with adding_to(folder, "index") as new:
        for name in NAMES:
            (new / name).write_text(text)


def test_a_failed_rename_leaves_the_old_and_no_moment_shows_a_mix(tmp_path, monkeypatch):
    save(tmp_path, "old")
    (tmp_path / "users own").write_text("kept")
    before, replace = contents(tmp_path), os.replace

    def failing(*paths):
        if (tmp_path / "index").exists():  # as a reader would find it, if we were killed now
            assert len({(tmp_path / name).read_text() for name in NAMES}) == 1
        else:
            assert is_half_written(tmp_path)
        if next(renames) == step:
            raise OSError(errno.EIO, "broken")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    for step in range(2 * len(NAMES)):  # noqa: B007
        renames = itertools.count()
        with pytest.raises(Ctx2LoraError, match=r"cannot write .*: broken"):
            save(tmp_path, "new")
        assert sorted(os.listdir(tmp_path)) == sorted(before)
        assert contents(tmp_path) == before
    save(tmp_path, "new")
    assert contents(tmp_path) == before | dict.fromkeys(NAMES, "new")


def test_writers_of_one_target_take_turns(tmp_path):
    def write(number):
        save(tmp_path, str(number))
        write_text(tmp_path / "file", str(number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(40)))
    assert sorted(os.listdir(tmp_path)) == sorted([*NAMES, "file"])
    assert len({contents(tmp_path)[name] for name in NAMES}) == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("writer", ["new_folder", "replacing"])
def test_a_signal_leaves_nothing_or_what_the_next_writer_clears(writer, stop, tmp_path):
    program = f"""
        import os, pathlib, sys
        from ctx2lora import cli
        from ctx2lora.io.writing import {writer} as writer
        def command():
            with writer(pathlib.Path(sys.argv[1])) as new:
                (new / "part" if new.is_dir() else new).write_text("half")
                os.kill(os.getpid(), int(sys.argv[2]))
        cli.main = command
        cli.run()
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tmp_path / "out"]
    assert subprocess.run([*command, str(int(stop))]).returncode in (-stop, 128 + stop)
    assert not (tmp_path / "out").exists()
    assert stop == signal.SIGKILL or not os.listdir(tmp_path)
    subprocess.run([*command, "0"], check=True)
    assert os.listdir(tmp_path) == ["out"]


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    inode = tmp_path.stat().st_ino
    with new_folder(tmp_path) as new:
        (new / "a").write_text("a")
    assert (tmp_path.stat().st_ino, os.listdir(tmp_path)) == (inode, ["a"])
    with pytest.raises(Ctx2LoraError, match="exists already"), new_folder(tmp_path):
        pass


def test_writing_leaves_the_programs_signals_alone(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with new_folder(tmp_path / "out"):
        assert signal.getsignal(signal.SIGTERM) is before
