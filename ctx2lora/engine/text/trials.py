"""Running a stranger's grammar or template in another process, within limits of time and memory.

The two sides exchange lines of JSON. The first sets the process up, and each later one is a job.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

CPU_SECONDS, MEMORY_BYTES = 2, 64 << 20  # for one job
_STACK_BYTES = 2 << 20  # less than the threads have that will use a grammar

_CAUSES = {
    -signal.SIGPROF: f"takes more than {CPU_SECONDS} seconds",
    -signal.SIGSEGV: "overflows the stack, since it is nested too deeply",
    -signal.SIGABRT: f"needs more than {MEMORY_BYTES >> 20} MiB",  # as Rust aborts without memory
}


class TrialFailed(Exception):
    """Its message says what the job does, as in "takes more than 2 seconds"."""


class Trials:
    """Processes that run `module`. Another starts whenever all are busy, so callers limit that."""

    def __init__(self, module: str) -> None:
        self._module, self._lock = module, threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _end_all, self._idle)

    def run(self, job: object, setup: Callable[[], object] = lambda: None) -> Any:
        with self._lock:
            process = self._idle.pop() if self._idle else None
        lines = [job]
        # After a fork, the parent's processes look as if they had ended, and are left alone.
        if process is None or process.poll() is not None:
            lines, process = [setup(), job], self._start()
        try:
            answer = _ask(process, lines)
        except BaseException:
            _end_all([process])
            raise
        if not answer:
            _end_all([process])
            if process.returncode in _CAUSES:
                raise TrialFailed(_CAUSES[process.returncode])
            raise ChildProcessError(f"{self._module} ended with {process.returncode}")
        self._idle.append(process)
        return json.loads(answer)

    def _start(self) -> "subprocess.Popen[bytes]":
        """It gets a new session, so that Ctrl-C reaches only us. It ends when its input does."""
        # malloc reserves 64 MiB of addresses for each further arena, which would blur the limit.
        settings = {"MALLOC_ARENA_MAX": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | settings,
        )


def answer_jobs(set_up: Callable[[Any], Callable[[Any], object]]) -> None:
    """The other process's side. `set_up` takes the first line, and gives what does a job."""

    def loop() -> None:
        do = set_up(json.loads(sys.stdin.readline()))
        in_use = psutil.Process().memory_info().vms
        _, unlimited = resource.getrlimit(resource.RLIMIT_AS)
        for line in sys.stdin:
            job = json.loads(line)
            # The job's own size is the caller's to limit. Its objects take more than its text.
            limit = in_use + MEMORY_BYTES + 32 * len(line)
            if unlimited == resource.RLIM_INFINITY or limit < unlimited:
                resource.setrlimit(resource.RLIMIT_AS, (limit, unlimited))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # which ends the process
            try:
                answer = json.dumps(do(job))
            except MemoryError:
                os.abort()
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, (unlimited, unlimited))
            print(answer, flush=True)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=loop)).start()
    thread.join()  # once the main thread has ended, some modules refuse to be imported


def _ask(process: "subprocess.Popen[bytes]", lines: list[object]) -> bytes:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        process.stdin.flush()
    return process.stdout.readline()


def _end_all(processes: "list[subprocess.Popen[bytes]]") -> None:
    for process in processes:
        with suppress(BrokenPipeError), process:
            process.kill()
