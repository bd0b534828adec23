"""The thread that runs the model: it takes jobs, and gives each its tokens."""

import logging
import queue
import threading
import uuid
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from ctx2lora.adapters.residents import Resident
from ctx2lora.errors import first_line
from ctx2lora.model.packed import PackedBatch
from ctx2lora.model.wrapper import MultiLoraModel, runtime_of
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.paged import PagedBatches, Scheduled
from ctx2lora.serve.sampling import Sampling, choose
from ctx2lora.serve.transcript import Transcript

Result = TypeVar("Result")
logger = logging.getLogger("ctx2lora")


class Update(NamedTuple):
    text: str = ""
    token: int | None = None
    # In the last update of a job: "stop", "length", "cancelled", or "error" with its text.
    finish: str | None = None


NOT_FINITE = Update("the model's output is not finite", finish="error")


@dataclass(eq=False)
class Job:
    prompt: Sequence[int]
    max_tokens: int
    ends: Collection[int]
    sampling: Sampling
    transcript: Transcript
    deliver: Callable[[Update], object]  # called in the engine's thread
    adapter: Resident | None = None  # acquired by the caller, and released by the engine
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    produced: int = 0


class Engine:
    def __init__(self, model: MultiLoraModel, batches: PagedBatches, metrics: Metrics) -> None:
        self._model, self._batches, self._metrics = model, batches, metrics
        self._jobs: dict[str, Job] = {}
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ctx2lora engine", daemon=True)
        self.failure: str | None = None  # of the scheduler, after which no job can run
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._orders.put(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        """Does nothing to a job that has ended."""
        self._orders.put(partial(self._end, job.id, Update(finish="cancelled")))

    def between_steps(self, work: Callable[[], Result]) -> "Future[Result]":
        """For other work on the model."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    with self._batches.unpaged():
                        future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._orders.put(run)
        return future

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                with torch.inference_mode():
                    while not self._jobs or not self._orders.empty():
                        if (order := self._orders.get()) is None:
                            return
                        order()
                    self._step()
            except Exception as error:
                logger.exception("the scheduler failed")
                self.failure = first_line(error)
                for request in list(self._jobs):
                    self._end(request, Update(self.failure, finish="error"))

    def _start(self, job: Job) -> None:
        self._jobs[job.id] = job
        if self.failure is not None:
            return self._end(job.id, Update(self.failure, finish="error"))
        self._metrics.prompt_tokens.inc(len(job.prompt))
        return self._batches.add(job.id, job.prompt, job.max_tokens)

    def _end(self, request: str, update: Update) -> None:
        if (job := self._jobs.pop(request, None)) is not None:
            self._batches.cancel(request)
            runtime_of(self._model).pool.release([] if job.adapter is None else [job.adapter])
            self._metrics.finished.labels(update.finish).inc()
            job.deliver(update)

    def _step(self) -> None:
        if scheduled := self._batches.schedule():
            wanting = [self._jobs[each.request] for each in scheduled if each.wants_token]
            ends = list(accumulate(each.tokens for each in scheduled))
            try:
                logits = self._forward(scheduled, ends)
                tokens = choose(logits[: len(wanting)], [job.sampling for job in wanting])
            except Exception as error:
                logger.exception("a step failed")
                self._batches.abandon(error)
            else:
                self._batches.commit([token or 0 for token in tokens])
                self._metrics.batch_size.observe(len(scheduled))
                self._metrics.generated_tokens.inc(len(tokens))
                for place in self._batches.overflowed():
                    self._end(scheduled[bisect_right(ends, place)].request, NOT_FINITE)
                for job, token in zip(wanting, tokens, strict=True):
                    self._advance(job, token)
        for request, reason in self._batches.failures():
            self._end(request, Update(reason, finish="error"))

    def _forward(self, scheduled: Sequence[Scheduled], ends: Sequence[int]) -> torch.Tensor:
        adapters = [self._jobs[each.request].adapter for each in scheduled]
        slots = {
            adapter: slot for slot, adapter in enumerate(dict.fromkeys(filter(None, adapters)))
        }
        ids = [-1 if adapter is None else slots[adapter] for adapter in adapters]
        kept = [end - 1 for end, each in zip(ends, scheduled, strict=True) if each.wants_token]
        at_head = [int(each.wants_token) for each in scheduled]
        if not kept:  # the head needs some input
            kept, at_head[0] = [0], 1
        layouts = [each.tokens for each in scheduled], at_head, [each.length for each in scheduled]
        with runtime_of(self._model).patch.running(
            PackedBatch(runtime_of(self._model).pool.view(list(slots)), ids, layouts)
        ):
            return self._batches.forward(kept)

    def _advance(self, job: Job, token: int | None) -> None:
        if token is None or job.id not in self._jobs:
            return self._end(job.id, NOT_FINITE)
        job.produced += 1
        is_end, is_full = token in job.ends, job.produced == job.max_tokens
        text = job.transcript.add(None if is_end else token, is_end or is_full)
        if is_end or job.transcript.is_stopped or is_full:
            is_stop = is_end or job.transcript.is_stopped
            return self._end(job.id, Update(text, token, "stop" if is_stop else "length"))
        job.deliver(Update(text, token))
        return None
