"""The process in which the kernels run, so that one that crashes or hangs costs only that process.

The two sides exchange pickles. The first makes the object that the worker serves, and each later
one calls a method of it.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn

from ctx2lora.errors import Ctx2LoraError, first_line

COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
PATIENCE = 60  # the seconds after which a call counts as hanging. It may have kernels to compile


class Failure(Exception):
    """Why a call failed. After a *fault*, nothing in the worker's memory can be trusted."""

    def __init__(self, cause: str, is_fault: bool = True) -> None:
        super().__init__(cause)
        self.is_fault = is_fault


class Worker:
    """Calls the methods of `make()` in another process, which starts anew after each fault."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *arguments: object) -> Any:
        if not self.is_running:
            self._start()
        return self._exchange((method, arguments, PATIENCE))

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with self._errors, suppress(BrokenPipeError, ProcessLookupError), process:
                os.killpg(process.pid, signal.SIGKILL)  # its compilers are in the group too

    def _start(self) -> None:
        """It gets a new session, so that Ctrl-C reaches only us."""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            self._exchange(self._make)
        except Failure as failure:
            raise Ctx2LoraError(f"cannot start the tuner's worker: {failure}") from failure

    def _exchange(self, message: object) -> Any:
        assert self._process is not None
        assert self._process.stdout is not None
        try:
            _send(pickle.dumps(message), self._process.stdin)
            answer = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            answer = Failure(self._cause_of_death(self._process.wait()))
        if isinstance(answer, Failure):
            if answer.is_fault:
                self.close()
            raise answer
        return answer

    def _cause_of_death(self, status: int) -> str:
        if status == -signal.SIGALRM:
            return "it hangs"
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return ": ".join([f"it crashes ({how})", *last_words])


def serve() -> None:
    """The worker's side."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that what a kernel prints is not taken for an answer
    os.register_at_fork(after_in_child=answers.close)  # or a compiler would hide our death
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=[messages], daemon=True).start()
    served = pickle.loads(messages.get())()
    _send(None, answers)
    while True:
        method, arguments, seconds = pickle.loads(messages.get())
        signal.alarm(seconds)  # which ends the process, even if it is stuck outside Python
        try:
            answer = getattr(served, method)(*arguments)
        except Failure as failure:
            answer = failure
        except Exception as error:
            answer = Failure(f"it fails: {first_line(error)}")
        signal.alarm(0)
        _send(answer, answers)


def _read_until_orphaned(messages: "queue.SimpleQueue[bytes]") -> NoReturn:
    """The input ends when the parent does, however that came about."""
    # A forked compiler closes `sys.stdin`, and would wait forever for the lock that we hold on it.
    with suppress(EOFError, pickle.UnpicklingError), os.fdopen(os.dup(0), "rb") as pipe:
        while True:
            messages.put(pickle.load(pipe))
    os.killpg(os.getpid(), signal.SIGKILL)
    raise SystemExit


def _send(value: object, pipe: IO[bytes] | None) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(value))
    pipe.flush()
