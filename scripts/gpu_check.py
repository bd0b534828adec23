"""Check, tune and time on this machine's card, in ten minutes, with no network and no weights.

    python scripts/gpu_check.py [--output gpu-check.jsonl] [--vllm UNPACKED_WHEEL]
                                [--only STAGE,STAGE] [--rehearse]

It installs nothing, and works in build/gpu-check. The stages that mostly compile run side by side.
Those that time then have the card to themselves, the most valuable first. Each result is a line of
the output as soon as it is known. An installed vLLM adds a last stage.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
LIB = WORK / "lib"
BUILT = ROOT / "kernels" / "ctx2lora_kernels"  # where `make build` leaves the libraries
DEFERRED = WORK / "candidates"  # a file for each candidate, which lists the tests that force it on

SECONDS = 570  # for all stages, which leaves room to start and to stop
# The most that each part may take. They seldom need it all, and the last stages get what is left.
BUILD_SECONDS, COMPILING_SECONDS, CANDIDATE_SECONDS = 240, 130, 40
TUNE_SECONDS, TIMING_SECONDS = 130, 75
VLLM_SECONDS = 300  # on top of all that, where vLLM is installed

# The figures that have a goal on an H100, by the names that the benchmarks give them.
TARGETS = {
    "Llama-8B: ms a step with an adapter for each row": ("at most", 8.6),
    "Llama-8B: that step over the one with no adapter": ("at most", 1.18),
    "Llama-8B: the step with one adapter over the one with none": ("at most", 1.03),
    "Llama-8B: speed in 4 bits over bf16, at one row": ("at least", 2.5),
    "Qwen3-30B-A3B, 4 layers: speed with an adapter for each row over none": ("at least", 0.85),
    "batched_lora: vLLM's time over ours": ("at least", 1.2),
    "experts: vLLM's time over ours": ("at least", 1.2),
    "32 layers: ms of the host's work for a step with a prompt": ("at most", 1.0),
}
COMPILING_AHEAD = "compiling ahead"  # it only saves time, so its end does not judge the run
# With an empty cache, the tests compile more kernels than fit the time. What they reach counts.
OPEN_ENDED = ("tests", "compute-sanitizer", "candidate: ")
TIMED_STAGES = ("dense step", "MoE step", "packed steps", "ops", "host's work", "serving")
# These hold Llama-8B in bf16, with 32 adapters and 32 contexts.
LLAMA_STAGES, LLAMA_GIB = ("dense step", "packed steps", "serving"), 30

# -P keeps the checkout's own ctx2lora, which may have no library built, off the path.
PYTHON = [sys.executable, "-P"]
WORKER, DONE = [*PYTHON, "-m", "ctx2lora.diagnostics.gpu_stages"], "The call is done.\n"
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
FAMILY_TESTS = "tests/gpu_code/test_families_on_card.py"
KERNEL_TESTS = (
    "tests/engine/test_gpu_engine.py",
    "tests/engine/test_candidates.py",
    "tests/runner/test_launches.py",
    "tests/kernels",
)
REHEARSED_TEST = ("tests/kernels/attention", "-k", "test_flash_attention_declines")  # a candidate's
SANITIZER_REFUSALS = ("Device not supported", "Error: Failed to", "not supported on this")

DESCRIBE = """
import json, os, torch
card = {"card": "a CPU", "architecture": "9.0", "GiB": 80, "unusable": {}}
if is_real := os.environ.get("TRITON_INTERPRET") != "1":
    found = torch.cuda.get_device_properties(0)
    card |= {"card": found.name, "architecture": f"{found.major}.{found.minor}"}
    card["GiB"] = found.total_memory >> 30
try:
    from ctx2lora_kernels.core import cuda_problem
    card["unusable"]["_cuda"] = cuda_problem() if is_real else ""
except Exception as error:
    card["unusable"]["_cpu"] = str(error)
print(json.dumps(card))
"""

# Every process of a rehearsal lacks what a rented machine lacks, and gets the tests' interpreter.
REHEARSAL_START = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "fastapi", "orjson", "gguf"]))
if "pytest" not in sys.orig_argv:
    import interpreter
    interpreter.install()
"""

say = partial(print, flush=True)  # a run that is cut short has then shown what it knew
Command = list[str]
Process = subprocess.Popen[str]


class Call(NamedTuple):
    """A function of gpu_stages.py. Workers take one after another, as importing takes seconds."""

    function: str
    arguments: Sequence[object] = ()


class Checker:
    """Runs jobs in the order in which they come, one for each core at a time."""

    def __init__(self, output: Path, cores: int, patience: float = 1) -> None:
        self.lines: list[dict[str, Any]] = []
        self.environment = os.environ | {"PYTHONPATH": str(LIB), "HF_HUB_OFFLINE": "1"}
        self.environment["OMP_WAIT_POLICY"] = "PASSIVE"  # or idle threads would take the cores
        self.cores, self.start_time = cores, time.monotonic()
        self._output, self._patience, self._writing = output, patience, threading.Lock()
        self._threads = ThreadPoolExecutor(cores)
        self._processes: list[Process] = []
        self._idle_workers: list[Process] = []
        self.end_in(SECONDS)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text("")

    def end_in(self, seconds: float) -> None:
        self._deadline = self._end = time.monotonic() + seconds * self._patience

    def grant(self, seconds: float) -> float:
        """Sets the time for the stages that start next, and returns how much of it there is."""
        self._deadline = min(time.monotonic() + seconds * self._patience, self._end)
        return self._deadline - time.monotonic()

    def stage(self, name: str, jobs: Sequence[Command | Call], *needs: str) -> bool:
        return self.start(name, jobs, *needs)()

    def start(self, name: str, jobs: Sequence[Command | Call], *needs: str) -> Callable[[], bool]:
        """Returns a function that waits for the stage. Each JSON object it prints is a result."""
        if missing := [need for need in needs if not (shutil.which(need) or find_spec(need))]:
            return lambda: self.end(name, "skipped", reason=f"{missing[0]} is missing")
        start = time.monotonic()
        running = [self._threads.submit(self._run, name, job, self._deadline) for job in jobs]

        def wait() -> bool:
            codes, logs = zip(*(each.result() for each in running), strict=True)
            if "compute-sanitizer" in needs and any(text in logs[0] for text in SANITIZER_REFUSALS):
                reason = "it refuses this device"
                return self.end(name, "skipped", reason=reason, log=logs[0][:1000])
            status = _status(name, codes, logs)
            tails = [
                log[-(300 if code == 0 else 6000) :] for code, log in zip(codes, logs, strict=True)
            ]
            has_passed = self.end(name, status, seconds=round(time.monotonic() - start), log=tails)
            for code, log in zip(codes, logs, strict=True):
                if code != 0 and log.strip():
                    say(f"  {log.strip().splitlines()[-1]:.200}")
            return has_passed

        return wait

    def end(self, name: str, status: str, **details: Any) -> bool:
        self.record({"stage": name, "status": status, **details})
        say(f"{name}: {status}" + f", since {details.get('reason')}" * ("reason" in details))
        return status == "passed"

    def record(self, line: dict[str, Any]) -> None:
        with self._writing, self._output.open("a") as file:
            self.lines.append(line)
            print(json.dumps(line), file=file)

    def results(self, stage: str | None = None) -> list[dict[str, Any]]:
        lines = (line for line in self.lines if "result" in line)
        return [line["result"] for line in lines if stage in (None, line["stage"])]

    def keep_one_worker(self) -> None:
        while len(self._idle_workers) > 1:
            _stop(self._idle_workers.pop())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            _stop(process)

    def _run(self, name: str, job: Command | Call, deadline: float) -> tuple[int | None, str]:
        """Returns the exit code, or None if time ran out, and the output that was not JSON."""
        if time.monotonic() >= deadline:
            return None, "no time was left to start it"
        process = self._ask_a_worker(job) if isinstance(job, Call) else self._spawn(job)
        timer = threading.Timer(deadline - time.monotonic(), _stop, [process])
        timer.start()
        log: list[str] = []
        for line in process.stdout or ():
            if line.endswith(DONE):
                timer.cancel()
                self._idle_workers.append(process)
                return 0, "".join(log)
            try:
                self.record({"stage": name, "result": {**json.loads(line)}})
            except (ValueError, TypeError):
                log.append(line)
        code = process.wait()
        timer.cancel()
        is_late = code != 0 and time.monotonic() >= deadline
        return None if is_late else code, "".join(log)

    def _ask_a_worker(self, call: Call) -> Process:
        """A worker ends at its first failure, since a fault on a GPU spoils the whole process."""
        try:
            worker = self._idle_workers.pop()
        except IndexError:
            worker = self._spawn(WORKER)
        with suppress(BrokenPipeError):  # its output then says why it has ended
            print(json.dumps([call.function, *call.arguments]), file=worker.stdin, flush=True)
        return worker

    def _spawn(self, command: Command) -> Process:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._processes.append(process)
        return process


def _status(stage: str, codes: Sequence[int | None], logs: Sequence[str]) -> str:
    """A job that was stopped has no exit code, but pytest's last line then counts its results."""
    stopped = [log for code, log in zip(codes, logs, strict=True) if code is None]
    if any(codes) or any(re.search(r"\d+ (failed|errors?)\b.* in \d", log) for log in stopped):
        return "failed"
    if not stopped:
        return "passed"
    has_passed_some = any(re.search(r"\d+ passed", log) for log in logs)
    return "cut short" if stage.startswith(OPEN_ENDED) and has_passed_some else "timed out"


def _stop(process: Process) -> None:
    """Stops its children too: a compiler that ran on would disturb the next stage's timings."""
    if process.returncode is not None:  # its id may be another's by now
        return
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)  # at which pytest prints its failures
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()  # until it has left the card


def take_libraries(built: Path, target: Path) -> dict[str, str]:
    """Copies the libraries that were built from today's sources. Says why, for each of the rest."""
    source_digest = run_path(str(ROOT / "scripts" / "source_digest.py"))["source_digest"]
    problems = {}
    for name in ("_cpu", "_cuda"):
        library = built / f"{name}.abi3.so"
        if not library.exists():
            problems[name] = "it is not there"
        elif source_digest(name) not in library.read_bytes():
            problems[name] = "it was built from other sources"
        else:
            shutil.copy(library, target)
    return problems


def prepare(checker: Checker) -> dict[str, Any] | None:
    """Lays the packages out as they are installed, with their libraries. Describes the card."""
    kernels = LIB / "ctx2lora_kernels"
    shutil.copytree(ROOT / "ctx2lora", LIB / "ctx2lora")
    shutil.copytree(ROOT / "benchmarks", LIB / "ctx2lora" / "bench")
    shutil.copytree(BUILT, kernels, ignore=shutil.ignore_patterns("*.so"))
    problems = take_libraries(BUILT, kernels)
    checker.grant(BUILD_SECONDS)
    if not checker.stage("card", [[*PYTHON, "-c", DESCRIBE]], "torch", "triton"):
        return None
    card = checker.results("card")[0]
    problems = {name: cause for name, cause in card["unusable"].items() if cause} | problems
    if "_cpu" in problems:
        problems.setdefault("_cuda", "it cannot be tried without the CPU library")
    checker.environment["TORCH_CUDA_ARCH_LIST"] = card["architecture"]

    builds = {}
    for name, other, needs in ("_cpu", "CUDA", ()), ("_cuda", "CPU", ("nvcc",)):
        library = f"{name}.abi3.so"
        checker.record({"library": library, "is_taken": name not in problems})
        if name not in problems:
            say(f"{library} is taken as it is")
            continue
        say(f"{library} has to be built: {problems[name]}")
        (kernels / library).unlink(missing_ok=True)
        command = ["env", f"CTX2LORA_BUILD_{other}=0", *PYTHON, "setup.py", "build_ext"]
        command += ["--build-temp", str(WORK / f"objects{name}"), "--build-lib", str(LIB)]
        builds[name] = checker.start(f"build of {library}", [command], *needs)
    # Triton's kernels need only the CPU library, which declares the ops.
    is_built = {name: wait() for name, wait in builds.items()}
    return card if is_built.get("_cpu", True) else None


def compile_and_check(checker: Checker, card: dict[str, Any], is_rehearsal: bool) -> None:
    """Compiling Triton's kernels takes most of this time, and a process does one at a time."""

    def shards(share: float) -> list[str]:
        count = max(int(checker.cores * share), 1)
        return [f"{index}/{count}" for index in range(count)]

    def pytest(share: float, *arguments: str) -> list[Command]:
        return [[*PYTEST, *arguments, f"--shard={shard}"] for shard in shards(share)]

    families = pytest(0.5, FAMILY_TESTS)
    tests = pytest(0.75, *KERNEL_TESTS, "-k", "triton or cuda or on_gpu")
    compiled = [each for each in TIMED_STAGES if each != "host's work"]
    compiled = compiled if card["GiB"] >= 64 else compiled[:1]  # a small card holds one at a time
    if is_rehearsal:  # it collects all the tests, and runs two
        families = pytest(1, FAMILY_TESTS, *KERNEL_TESTS, "-k", "test_family and phi3")
        tests, compiled = pytest(1, *REHEARSED_TEST), ["ops"]
    DEFERRED.mkdir()
    tests = [["env", f"DEFER_CANDIDATES_TO={DEFERRED}", *command] for command in tests]

    checker.grant(COMPILING_SECONDS)
    check = checker.start("check", [Call("check", [shard]) for shard in shards(0.5)])
    others = [
        checker.start(COMPILING_AHEAD, [Call("compile", [stage]) for stage in compiled]),
        checker.start("families", families, "pytest", "peft"),
        start_sanitizer(checker, is_rehearsal),
        checker.start("tests", tests, "pytest", "peft"),
    ]
    print_first_verdict(checker, card["card"], has_passed=check())
    for wait in others:
        wait()

    # Each candidate's tests have their own processes, so that a fault costs no other result.
    checker.grant(CANDIDATE_SECONDS)
    lists = {file.name: file.read_text().splitlines() for file in sorted(DEFERRED.iterdir())}
    waits = []
    for name, ids in lists.items():
        count = min(max(checker.cores // len(lists), 1), len(ids))
        commands = [[*PYTEST, *ids[index::count]] for index in range(count)]
        waits.append(checker.start(f"candidate: {name}", commands))
    for wait in waits:
        wait()


def print_first_verdict(checker: Checker, card: str, has_passed: bool) -> None:
    checks = [each for each in checker.results("check") if "op" in each]
    wrong = [each for each in checks if each["failure"]]
    verdict = "right" if has_passed else "wrong" if wrong else "not known to be right"
    seconds = round(time.monotonic() - checker.start_time)
    checker.record({"kernels": verdict, "seconds": seconds})
    say(f"First verdict, after {seconds} s: the kernels are {verdict} on {card}.")
    say(f"  {len(checks) - len(wrong)} of {len(checks)} comparisons with the reference agree")
    for each in wrong:
        say(f"  {each['op']} ({each['backend']}): {each['failure']}")


def start_sanitizer(checker: Checker, is_rehearsal: bool) -> Callable[[], bool]:
    if is_rehearsal or not any(LIB.rglob("_cuda*.so")):
        return lambda: checker.end("compute-sanitizer", "skipped", reason="no CUDA kernel runs")
    # Without the caching allocator, each tensor has an end that memcheck knows.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", "kns=ctx2lora", "--tool"]
    files = ["tests/kernels/lora/test_lora.py", "tests/kernels/moe/test_routing.py"]
    chosen = [*PYTEST, *files, "-k", "cuda and (bfloat16 and not delta or sort)"]
    commands = [[*sanitizer, tool, *chosen] for tool in ("memcheck", "racecheck", "synccheck")]
    return checker.start("compute-sanitizer", commands, "compute-sanitizer", "pytest")


def tune_and_time(checker: Checker, card: dict[str, Any], table: Path) -> None:
    checker.keep_one_worker()
    seconds = checker.grant(TUNE_SECONDS) - 20  # it may be in the middle of a choice by then
    checker.stage("tune", [Call("tune", [seconds, str(table)])])
    calls = {stage: Call("time", [stage, str(table)]) for stage in TIMED_STAGES}
    calls["dense step without the table"] = Call("time", [TIMED_STAGES[0]])
    for stage, call in calls.items():
        time_stage(checker, card, stage, call, TIMING_SECONDS)


def time_stage(
    checker: Checker, card: dict[str, Any], stage: str, call: Call, seconds: float
) -> None:
    if card["GiB"] < LLAMA_GIB and call.arguments[0] in LLAMA_STAGES:
        checker.end(stage, "skipped", reason=f"it needs {LLAMA_GIB} GiB")
        return
    checker.grant(seconds)
    checker.stage(stage, [call])
    for each in checker.results(stage):
        if "measured" in each:
            say(f"  {each['name']}: {each['measured']:.4g}, {describe_tuning(each)}")


def timed_stages(text: str) -> list[str]:
    stages = [each.strip() for each in text.split(",")]
    if not set(stages) <= set(TIMED_STAGES):
        raise argparse.ArgumentTypeError(f"the timed stages are {', '.join(TIMED_STAGES)}")
    return stages


def describe_tuning(figure: dict[str, Any]) -> str:
    """A table may have changed none of the choices behind a figure."""
    return "tuned" if figure["tuned_choices"] else "default kernels"


def check_plugins(checker: Checker) -> None:
    checker.end_in(VLLM_SECONDS)
    entry_points = [*PYTHON, "setup.py", "egg_info", "--egg-base", str(LIB)]
    if checker.stage("vLLM entry point", [entry_points], "vllm"):
        test = [*PYTEST, "tests/integrations/vllm/test_engine_with_plugins.py", "-k"]
        checker.stage("vLLM plug-ins", [[*test, "dense"], [*test, "MoE"]], "pytest", "peft")


def print_targets(checker: Checker, card: str) -> None:
    """Where a figure was measured twice, the first counts, which had the table."""
    figures = {each["name"]: each for each in checker.results()[::-1] if "measured" in each}
    say("Targets on an H100:")
    for name, (bound, goal) in TARGETS.items():
        verdict, detail = "not measured", ""
        if figure := figures.get(name):
            measured = figure["measured"]
            detail = f" ({measured:.4g} on {card}, {describe_tuning(figure)})"
            if "H100" in card:
                is_met = measured <= goal if bound == "at most" else measured >= goal
                verdict = "met" if is_met else "missed"
        checker.record({"target": name, "goal": goal, "verdict": verdict})
        say(f"  {name}, {bound} {goal}: {verdict}{detail}")


def check_rehearsal(checker: Checker, table: Path) -> None:
    """A renamed figure or test would otherwise be missed only on a card."""
    names = {each.get("name") for each in checker.results()}
    missing = [name for name in TARGETS if name not in names and "vLLM" not in name]
    missing += [] if any(DEFERRED.glob("*")) else ["a test with a candidate"]
    missing += [] if table.exists() else ["a tuning table"]
    if missing:
        checker.end("rehearsal", "failed", reason=f"nothing gave {missing}")


def rehearsing(environment: dict[str, str]) -> None:
    (WORK / "sitecustomize.py").write_text(REHEARSAL_START)
    environment |= {"TRITON_INTERPRET": "1", "CTX2LORA_BACKEND": "triton"}
    environment["PYTHONPATH"] += os.pathsep.join(["", str(WORK), str(ROOT / "tests" / "helpers")])


def main() -> int:
    parser = argparse.ArgumentParser(description="Check ctx2lora on this machine's GPU.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.jsonl"))
    parser.add_argument("--vllm", type=Path, help="Its unpacked wheel, whose kernels are peers.")
    parser.add_argument(
        "--only", type=timed_stages, help="Time these, with the tuning.json beside the output."
    )
    parser.add_argument("--rehearse", action="store_true", help="On a CPU, with tiny shapes.")
    options = parser.parse_args()
    output, is_rehearsal = options.output.resolve(), options.rehearse
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    cores = 1 if is_rehearsal else max(len(os.sched_getaffinity(0)), 2)
    checker = Checker(output, min(cores, 16), patience=10 if is_rehearsal else 1)
    if options.vllm:
        checker.environment["CTX2LORA_VLLM_WHEEL"] = str(options.vllm.resolve())
    if is_rehearsal:
        rehearsing(checker.environment)
    # A rehearsal's table is for no card, and `tune` would refuse to add a real card's to it.
    table = (WORK if is_rehearsal else output.parent) / "tuning.json"
    with closing(checker):
        card = prepare(checker)
        if card and options.only:
            for stage in options.only:
                time_stage(checker, card, stage, Call("time", [stage, str(table)]), SECONDS)
        elif card:
            compile_and_check(checker, card, is_rehearsal)
            tune_and_time(checker, card, table)
            check_plugins(checker)
    if is_rehearsal and not options.only:
        check_rehearsal(checker, table)
    print_targets(checker, card["card"] if card else "")
    say(f"The details are in {output}.")
    statuses = {
        line.get("status") for line in checker.lines if line.get("stage") != COMPILING_AHEAD
    }
    return int("failed" in statuses or "timed out" in statuses)


if __name__ == "__main__":
    sys.exit(main())
