"""Check, time and tune on this machine's card, in ten minutes, with no network and no weights.

    python scripts/gpu_check.py [--output gpu-check.jsonl] [--vllm UNPACKED_WHEEL] [--rehearse]

It installs nothing: the build goes to build/gpu-check. The most valuable stage comes first, and
each result is a line of the output as soon as it is known. An installed vLLM adds a last stage.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
# They add up to 570, which leaves room to start and to stop. What a stage saves goes to the next.
SECONDS = {
    "card": 15,
    "build": 90,
    "check": 60,
    "dense model": 120,
    "MoE model": 70,
    "ops": 70,
    "tune": 80,
    "tests": 45,
    "compute-sanitizer": 20,
}
VLLM_SECONDS = 300  # on top of those, where vLLM is installed
LOAN = 150  # seconds that the first two stages may take from the others, which need the build
# -P keeps the checkout's own ctx2lora, which has no library built, off the path.
PYTHON = [sys.executable, "-P"]
STAGE = [*PYTHON, "-m", "ctx2lora.diagnostics.gpu_stages"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZER_REFUSALS = ("Device not supported", "Error: Failed to", "not supported on this")
NOT_ON_A_RENTED_MACHINE = ("pydantic", "fastapi", "orjson", "gguf")

DESCRIBE = """
import json, os, torch
is_real = "TRITON_INTERPRET" not in os.environ
major, minor = torch.cuda.get_device_capability() if is_real else (9, 0)
name = torch.cuda.get_device_name() if is_real else "none: this is a rehearsal"
print(json.dumps({"card": name, "architecture": f"{major}.{minor}"}))
"""

Command = list[str]


class Checker:
    def __init__(self, output: Path, patience: float = 1) -> None:
        self.lines: list[dict[str, Any]] = []
        self.environment = os.environ | {"PYTHONPATH": str(WORK / "lib"), "HF_HUB_OFFLINE": "1"}
        self._output, self._patience, self._writing = output, patience, threading.Lock()
        self._deadline = time.monotonic()
        self._end = self._deadline + sum(SECONDS.values()) * patience
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text("")

    def grant(self, seconds: float) -> float:
        """Adds to the time that stages may take, and returns what is left of it."""
        granted = max(self._deadline, time.monotonic()) + seconds * self._patience
        self._deadline = min(granted, self._end)
        return self.seconds_left()

    def prolong(self, seconds: float) -> None:
        self._deadline = self._end = time.monotonic() + seconds * self._patience

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def stage(self, name: str, commands: list[Command], *needs: str) -> bool:
        """Runs the commands side by side. Each JSON object that they print is a result."""
        start = time.monotonic()
        if missing := [need for need in needs if not (shutil.which(need) or find_spec(need))]:
            return self.end(name, "skipped", reason=f"{missing[0]} is missing")
        with ThreadPoolExecutor(len(commands)) as threads:
            codes, logs = zip(
                *threads.map(lambda each: self._run(name, each), commands), strict=True
            )
        if "compute-sanitizer" in needs and any(text in logs[0] for text in SANITIZER_REFUSALS):
            return self.end(name, "skipped", reason="it refuses this device", log=logs[0][:1000])
        has_failed = any(code not in (0, None) for code in codes)
        status = "failed" if has_failed else "timed out" if None in codes else "passed"
        tails = [
            log[-(300 if code == 0 else 6000) :] for code, log in zip(codes, logs, strict=True)
        ]
        return self.end(name, status, seconds=round(time.monotonic() - start), log=tails)

    def end(self, name: str, status: str, **details: Any) -> bool:
        self.record({"stage": name, "status": status, **details})
        print(f"{name}: {status} {details.get('reason', '')}".strip(), flush=True)
        return status == "passed"

    def record(self, line: dict[str, Any]) -> None:
        with self._writing, self._output.open("a") as file:
            self.lines.append(line)
            print(json.dumps(line), file=file)

    def results(self) -> list[dict[str, Any]]:
        return [line["result"] for line in self.lines if "result" in line]

    def _run(self, name: str, command: Command) -> tuple[int | None, str]:
        """Returns the exit code, or None if time ran out, and the output that was not JSON."""
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            timer = threading.Timer(self.seconds_left(), _stop, [process])
            timer.start()
            log = []
            for line in process.stdout or ():
                try:
                    self.record({"stage": name, "result": {**json.loads(line)}})
                except (ValueError, TypeError):
                    log.append(line)
            code = process.wait()
            timer.cancel()
        is_late = code != 0 and self.seconds_left() <= 0
        return None if is_late else code, "".join(log)


def _stop(process: "subprocess.Popen[str]") -> None:
    """Stops its children too: a compiler that ran on would disturb the next stage's timings."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)  # at which pytest prints its failures
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        os.killpg(process.pid, signal.SIGKILL)


def build(checker: Checker, is_rehearsal: bool) -> bool:
    """Triton needs only the CPU library, which declares the ops. The CUDA one builds beside it."""
    if is_rehearsal:  # the build then finds its libraries up to date
        for library in (ROOT / "kernels").rglob("*.so"):
            folder = WORK / ("cuda" if "cuda" in library.name else "lib") / "ctx2lora_kernels"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, folder)

    def setup(command: str, name: str, only: str) -> Command:
        folders = ["--build-temp", str(WORK / f"{name}-objects"), "--build-lib", str(WORK / name)]
        return ["env", only, *PYTHON, "setup.py", command, *folders]

    with ThreadPoolExecutor(1) as thread:
        command = setup("build_ext", "cuda", "CTX2LORA_BUILD_CPU=0")
        cuda = thread.submit(checker.stage, "CUDA build", [command], "nvcc")
        is_built = checker.stage("build", [setup("build", "lib", "CTX2LORA_BUILD_CUDA=0")])
    for library in (WORK / "cuda").rglob("_cuda*.so") if is_built and cuda.result() else ():
        shutil.copy(library, WORK / "lib" / "ctx2lora_kernels")
    return is_built


def check(checker: Checker, table: Path, is_rehearsal: bool) -> None:
    def stage(name: str, commands: list[Command], *needs: str) -> bool:
        checker.grant(SECONDS[name])
        return checker.stage(name, commands, *needs)

    checker.grant(LOAN)
    if not stage("card", [[*PYTHON, "-c", DESCRIBE]], "torch", "triton"):
        return
    checker.environment["TORCH_CUDA_ARCH_LIST"] = checker.results()[0]["architecture"]
    checker.grant(SECONDS["build"])
    if not build(checker, is_rehearsal):
        return
    checker.grant(-LOAN)
    # Compiling Triton kernels takes most of the time, and each process does one at a time.
    shards = [f"{n}/{count}" for count in [min(12, os.cpu_count() or 1)] for n in range(count)]
    stage("check", [[*STAGE, "check", shard] for shard in shards])
    stage("dense model", [[*STAGE, "dense"]])
    stage("MoE model", [[*STAGE, "moe"]])
    stage("ops", [[*STAGE, "ops"]])
    left = checker.grant(SECONDS["tune"])
    checker.stage("tune", [[*STAGE, "tune", str(8 if is_rehearsal else left - 20), str(table)]])

    files = ["tests/engine/test_gpu_engine.py", "tests/runner/test_launches.py", "tests/kernels"]
    chosen = [*PYTEST, *files, "-k", "triton or cuda or on_gpu"]
    tests = [[*chosen, f"--shard={shard}"] for shard in shards]
    stage("tests", [[*chosen, "--collect-only"]] if is_rehearsal else tests, "pytest", "peft")
    if is_rehearsal or not any((WORK / "lib").rglob("_cuda*.so")):
        checker.end("compute-sanitizer", "skipped", reason="no CUDA kernel runs")
    else:
        stage("compute-sanitizer", sanitizer_commands(), "compute-sanitizer", "pytest")
    check_plugins(checker)


def check_plugins(checker: Checker) -> None:
    checker.prolong(VLLM_SECONDS)
    entry_points = [*PYTHON, "setup.py", "egg_info", "--egg-base", str(WORK / "lib")]
    if checker.stage("vLLM entry point", [entry_points], "vllm"):
        test = [*PYTEST, "tests/integrations/vllm/test_engine_with_plugins.py", "-k"]
        checker.stage("vLLM plug-ins", [[*test, "dense"], [*test, "MoE"]], "pytest", "peft")


def sanitizer_commands() -> list[Command]:
    # Without the caching allocator, each tensor has an end that memcheck knows.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", "kns=ctx2lora", "--tool"]
    files = ["tests/kernels/lora/test_lora.py", "tests/kernels/moe/test_routing.py"]
    chosen = [*PYTEST, *files, "-k", "cuda and (bfloat16 and not delta or sort)"]
    return [[*sanitizer, tool, *chosen] for tool in ("memcheck", "racecheck", "synccheck")]


def summarise(checker: Checker) -> None:
    results = checker.results()
    figures = {each["name"]: each for each in results if "measured" in each}
    goals = [name for each in results for name in each.get("goals", ())]
    for name in (name for name in figures if name not in goals):
        print(f"  {name}: {figures[name]['measured']:.3g}")
    for name in goals:
        found = figures.get(name)
        verdict = "not measured" if found is None else "met" if found["met"] else "missed"
        checker.record({"target": name, "verdict": verdict})
        figure = f", {found['measured']:.3g} against {found['goal']}" if found else ""
        print(f"  {name}: {verdict}{figure}")


def rehearsing(environment: dict[str, str]) -> None:
    absent = WORK / "absent"
    absent.mkdir(exist_ok=True)
    lines = f"import sys\nsys.modules.update(dict.fromkeys({NOT_ON_A_RENTED_MACHINE}))\n"
    (absent / "sitecustomize.py").write_text(lines)
    (absent / "ninja").symlink_to(shutil.which("false") or "")  # with it, all is built again
    environment["PATH"] = f"{absent}{os.pathsep}{environment['PATH']}"
    environment |= {"TRITON_INTERPRET": "1", "CTX2LORA_BACKEND": "triton"}
    environment["PYTHONPATH"] += f"{os.pathsep}{absent}"


def main() -> int:
    parser = argparse.ArgumentParser(description="Check ctx2lora on this machine's GPU.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.jsonl"))
    parser.add_argument("--vllm", type=Path, help="Its unpacked wheel, whose kernels are peers.")
    parser.add_argument("--rehearse", action="store_true", help="On a CPU, with tiny shapes.")
    options = parser.parse_args()
    output = options.output.resolve()
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    checker = Checker(output, patience=10 if options.rehearse else 1)
    if options.vllm:
        checker.environment["CTX2LORA_VLLM_WHEEL"] = str(options.vllm.resolve())
    if options.rehearse:
        rehearsing(checker.environment)
    # A rehearsal's table is for no card, and `tune` would refuse to add a real card's to it.
    table = (WORK if options.rehearse else output.parent) / "tuning.json"
    check(checker, table, options.rehearse)
    summarise(checker)
    print(f"details are in {output}")
    return int(any(line.get("status") in ("failed", "timed out") for line in checker.lines))


if __name__ == "__main__":
    sys.exit(main())
