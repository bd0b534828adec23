"""Build, test and benchmark on this machine's card, within eight minutes and with no network.

    python scripts/gpu_check.py [--output gpu-check.json]

It installs nothing: the build goes to build/gpu-check. The file is rewritten after every stage.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
TOTAL_SECONDS = 470
# -P keeps the checkout's own ctx2lora, which has no library built, off the path.
PYTHON = [sys.executable, "-P"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TEST_FILES = [f"tests/kernels/test_{name}.py" for name in ("lora", "routing", "experts", "on_gpu")]
SANITIZER_REFUSALS = ("Device not supported", "Error: Failed to", "not supported on this")

DESCRIBE = """
import json, torch
major, minor = torch.cuda.get_device_capability()
print(json.dumps({"card": torch.cuda.get_device_name(), "architecture": f"{major}.{minor}"}))
"""
DOCTOR = """
import dataclasses, json, sys, torch
from ctx2lora.diagnostics.doctor import diagnose
found = diagnose(torch.device("cuda"))
print(json.dumps(dataclasses.asdict(found)))
sys.exit(any(check.failure for check in found.checks))
"""
BENCHMARK = """
import json, torch
from ctx2lora.bench import {0}, vllm_peers
device = torch.device("cuda")
options = dict(dtype=torch.bfloat16, device=device, rounds=5, progress=iter)
print(json.dumps({0}.run({1}).as_dict() | dict(vllm=vllm_peers.problem() or "measured")))
"""
# stage: (module, arguments, the libraries that it needs, seconds)
BENCHMARKS = {
    "graph replay, Mistral-7B": ("graphs", "device, 5", [], 60),
    "experts, Qwen3-235B": ("moe", '["qwen3-235b-a22b"], [1, 32, 2048], **options', [], 70),
    "against PEFT, Mistral-7B": (
        "lora",
        '["mistral-attention", "mistral-up"], delta_only=False, **options',
        ["peft"],
        60,
    ),
}
FIRST_BENCHMARK, *OTHER_BENCHMARKS = BENCHMARKS


class Checker:
    def __init__(self, output: Path) -> None:
        self.stages: dict[str, dict[str, Any]] = {}
        self.environment = os.environ | {"PYTHONPATH": str(WORK / "lib"), "HF_HUB_OFFLINE": "1"}
        self._output, self._deadline = output, time.monotonic() + TOTAL_SECONDS

    def stage(
        self, name: str, commands: list[list[str]], seconds: float, needs: list[str]
    ) -> dict[str, Any]:
        """Run the commands side by side. What the last one prints last is kept if it is JSON."""
        start = time.monotonic()
        seconds = min(seconds, self._deadline - start)
        if missing := [need for need in needs if not (shutil.which(need) or find_spec(need))]:
            return self.record(name, status="skipped", reason=f"{missing[0]} is missing")
        if seconds < 5:
            return self.record(name, status="timed out", reason="no time was left")
        codes, logs = self._run(commands, start + seconds)
        status = "timed out" if None in codes else "failed" if any(codes) else "passed"
        if "compute-sanitizer" in needs and any(text in logs[0] for text in SANITIZER_REFUSALS):
            return self.record(
                name, status="skipped", reason="it refuses this device", log=logs[0][:1000]
            )
        details: dict[str, Any] = {
            "log": [
                log[-(300 if code == 0 else 6000) :] for code, log in zip(codes, logs, strict=True)
            ]
        }
        for line in logs[-1].splitlines():
            with suppress(ValueError):
                if line.startswith("{"):
                    details = {"result": json.loads(line)}
        return self.record(name, status=status, seconds=round(time.monotonic() - start), **details)

    def record(self, name: str, **outcome: Any) -> dict[str, Any]:
        self.stages[name] = outcome
        print(f"{name}: {outcome['status']} {outcome.get('reason', '')}", flush=True)
        temporary = self._output.with_suffix(".tmp")
        temporary.write_text(json.dumps(self.stages, indent=2) + "\n")
        temporary.replace(self._output)
        return outcome

    def _run(
        self, commands: list[list[str]], deadline: float
    ) -> tuple[list[int | None], list[str]]:
        paths = [WORK / f"log-{index}.txt" for index in range(len(commands))]
        with ExitStack() as stack:
            processes = []
            for command, path in zip(commands, paths, strict=True):
                log = stack.enter_context(path.open("w"))
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                stack.callback(_stop, process)
                processes.append(process)
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
            codes = [process.poll() for process in processes]
        return codes, [path.read_text(errors="replace") for path in paths]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With its children: a compiler that ran on would disturb the next stage's timings."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def check(checker: Checker) -> None:
    card = checker.stage("card", [[*PYTHON, "-c", DESCRIBE]], 30, ["torch"])
    if card["status"] != "passed":
        return
    checker.environment["TORCH_CUDA_ARCH_LIST"] = card["result"]["architecture"]
    shutil.rmtree(WORK / "lib", ignore_errors=True)
    build = [
        *PYTHON,
        "setup.py",
        "build",
        "--build-base",
        str(WORK),
        "--build-lib",
        str(WORK / "lib"),
    ]
    if checker.stage("build", [build], 120, ["setuptools"])["status"] != "passed":
        return
    checker.stage("doctor", [[*PYTHON, "-c", DOCTOR]], 60, [])
    benchmark(checker, FIRST_BENCHMARK)  # the main figures, before slow tests can use up the time

    # Compiling Triton kernels takes most of the time, and each process does one at a time.
    shards = min(12, os.cpu_count() or 1)
    tests = [
        [*PYTEST, *TEST_FILES, "-k", "triton or cuda or on_gpu", f"--shard={i}/{shards}"]
        for i in range(shards)
    ]
    checker.stage("kernel tests", tests, 110, ["pytest"])
    model_tests = [
        *PYTEST,
        "tests/model/test_launches.py",
        "tests/model/test_against_peft.py",
        "-k",
        "on_gpu or other_back_ends",
    ]
    checker.stage(
        "model tests", [[*model_tests, f"--shard={i}/4"] for i in range(4)], 70, ["pytest", "peft"]
    )

    # Without the caching allocator, each tensor has an end that memcheck knows.
    sanitized = [*PYTEST, *TEST_FILES[:2], "-k", "cuda and (bfloat16 and not delta or sort)"]
    tools = [
        [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=ctx2lora",
            *sanitized,
        ]
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    if any((WORK / "lib").rglob("_cuda*.so")):
        checker.stage("compute-sanitizer", tools, 60, ["compute-sanitizer", "pytest"])
    else:
        checker.record("compute-sanitizer", status="skipped", reason="there is no matching nvcc")
    benchmark(checker, *OTHER_BENCHMARKS)


def benchmark(checker: Checker, *names: str) -> None:
    for name in names:
        module, arguments, needs, seconds = BENCHMARKS[name]
        checker.stage(name, [[*PYTHON, "-c", BENCHMARK.format(module, arguments)]], seconds, needs)


def main() -> int:
    parser = argparse.ArgumentParser(description="Check ctx2lora on this machine's GPU.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    output = parser.parse_args().output
    WORK.mkdir(parents=True, exist_ok=True)
    checker = Checker(output)
    check(checker)
    print(f"details are in {output}")
    return int(any(s["status"] not in ("passed", "skipped") for s in checker.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
