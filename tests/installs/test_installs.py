"""The package as users install it, in a new environment and outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ctx2lora.bench.serving import server_process

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def wheel_from_the_sdist():
    run("git", "clone", ROOT, "clone")
    run("venv/bin/pip", "install", "build")
    run("venv/bin/python", "-m", "build", "clone", "--outdir", "dist")
    (wheel,) = Path("dist").glob("*.whl")
    run("venv/bin/pip", "install", "--no-compile", f"{wheel}[serve]")


def git_url_with_clang():
    compilers = {"CC": "clang-19", "CXX": "clang++-19", "CTX2LORA_BUILD_CUDA": "0"}
    requirement = f"ctx2lora[serve] @ git+file://localhost{ROOT}"
    run("venv/bin/pip", "install", "--no-compile", requirement, **compilers)


@pytest.mark.parametrize("install", [wheel_from_the_sdist, git_url_with_clang])
def test_doctor_demo_and_serve(install, tmp_path, monkeypatch):
    """Both ways install the last commit, and not the working tree."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv")
    install()
    (package,) = tmp_path.glob("venv/lib/*/site-packages/ctx2lora")
    assert "cpp" in run("venv/bin/ctx2lora", "doctor")
    assert "Arr" in run("venv/bin/ctx2lora", "demo")

    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    with server_process.serving([MODEL, "--adapter-dir", package / "demo_adapters"]) as server:
        question = {"role": "user", "content": "What is a lighthouse?"}
        chat = {"model": "json", "messages": [question], "temperature": 0, "max_tokens": 200}
        status, answer = server.call("/v1/chat/completions", chat)
    assert status == 200
    assert "answer" in json.loads(answer["choices"][0]["message"]["content"])
