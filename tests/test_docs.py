"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest

from ctx2lora.bench.serving.server_process import serving
from ctx2lora.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}
SERVING = ROOT / "docs" / "serving.md"
QUICK = ("README.md", "api.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def examples(language):
    """Those of the README and the API are quick."""
    return [
        pytest.param(
            code,
            id=f"{page.name}-{number}",
            marks=[pytest.mark.slow] * (page.name not in QUICK),
        )
        for page in PAGES
        for number, code in enumerate(blocks(page, language))
        if page != SERVING and (language == "console" or "import " in code)
    ]


@pytest.fixture
def in_a_clone(monkeypatch, tmp_path):
    for folder in ("benchmarks", "ctx2lora", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", examples("python"))
def test_example_runs(code, in_a_clone, capsys):
    names = {}
    exec(code, names)
    printed = capsys.readouterr().out
    assert names["y"].isfinite().all() if "y" in names else printed.strip()
    # The comment lines that end an example show what it prints.
    shown = takewhile(lambda line: line.startswith("# "), reversed(code.splitlines()))
    assert [line for line in shown if line.removeprefix("# ") not in printed] == []


def spaced(text):
    """Spacing varies with the terminal. A page writes ... for a figure that varies too."""
    return f" {' '.join(text.split())} "


@pytest.mark.parametrize("session", examples("console"))
def test_commands_print_what_is_shown(session, in_a_clone, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for command, *shown in map(str.splitlines, session.split("$ ctx2lora ")[1:]):
        arguments = shlex.split(command)
        assert main(arguments) == 0
        printed = spaced("".join(capsys.readouterr()))
        parts = [spaced(part) for line in shown for part in line.split("...") if part.strip()]
        assert [part for part in parts if part not in printed] == []
        assert "failed" not in printed
        if arguments[-2] in ("-o", "--plot", "--profile"):
            output = Path(arguments[-1])
            files = filter(Path.is_file, [output, *output.rglob("*")])
            assert sum(each.stat().st_size for each in files) > 1000


@pytest.mark.slow
def test_the_server_answers_its_client(in_a_clone, capsys):
    command, [client] = blocks(SERVING, "sh")[0], blocks(SERVING, "python")
    assert command in PAGES[ROOT / "README.md"]
    with serving(shlex.split(command)[2:]) as server:
        exec(client.replace(":8000", f":{server.port}"), {})
    assert capsys.readouterr().out.startswith("Arr")


@pytest.mark.parametrize("package", ["ctx2lora", "ctx2lora.placement", "ctx2lora_kernels"])
def test_a_package_exports_only_what_the_manual_shows(package):
    shown = re.findall(r"(?<=[`.])\w+", PAGES[ROOT / "docs" / "api.md"])
    assert set(import_module(package).__all__) - set(shown) == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(file, anchor):
        target = (page.parent / file).resolve() if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page])
    assert [link for link in links if not leads_somewhere(*link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:benchmarks|csrc|ctx2lora|kernels|tests)/[\w./]*)`", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []


def check_figures(root):
    command = [sys.executable, root / "scripts" / "figures", "--check"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_figures_are_those_of_the_saved_runs():
    checked = check_figures(ROOT)
    assert checked.returncode == 0, checked.stderr


def test_a_new_run_outdates_its_table_and_its_chart(tmp_path):
    for folder in ("benchmarks/results", "docs", "scripts/figures"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    run = tmp_path / "benchmarks/results/epyc-zen5/attention.json"
    run.write_text(run.read_text().replace('"times_ours": ', '"times_ours": 1'))
    checked = check_figures(tmp_path)
    named = [line.split()[0] for line in checked.stderr.splitlines()]
    assert named == ["docs/images/epyc-zen5-ops.svg", "docs/benchmarks.md"]
    assert checked.returncode == 1
