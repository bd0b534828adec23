"""One step of the engine: schedule, run, sample, and append the new tokens."""

import logging
from collections.abc import Sequence

import torch

from ctx2lora.checkpoints.finishing import describe_weights
from ctx2lora.checkpoints.generation_config import context_window, continues_text
from ctx2lora.engine.executors.paged import Accept, PagedExecutor
from ctx2lora.engine.executors.patched import PatchedExecutor
from ctx2lora.engine.memory import CacheLimits, affordable, cache_layout, default_batch
from ctx2lora.engine.request import Request, SampledToken, Scheduled
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora.errors import Ctx2LoraError, first_line, is_failure
from ctx2lora.runner.tuned import tuning_advice
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import BLOCK_SIZE, describe_backend
from ctx2lora_kernels.step import blocks_for

NOT_FINITE = "the model's output is not finite"
MAX_CACHE_TOKENS = 1 << 30  # by default, so that a step can number their places in 32 bits
MAX_LOGITS = 1 << 29  # for the prompt logprobs of a model that takes no chunks

logger = logging.getLogger("ctx2lora")


class EngineCore:
    """Only one thread at a time may use it, except where a method says otherwise.

    Requests run on the runner if the model has one. Otherwise, or if their adapter changes more
    than linear layers, they run on the patched layers. So one step may use both executors.
    """

    def __init__(
        self,
        wrapper: MultiLoraModel,
        cache_tokens: int | None = None,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        policy: type[Scheduler] = Scheduler,
    ) -> None:
        self.runtime, self._runner_choice = wrapper.runtime, wrapper.runner_choice
        model = wrapper.model
        if not continues_text(model) or model.config.is_encoder_decoder:
            raise Ctx2LoraError(
                f"the engine needs a decoder-only model, not {type(model).__name__}"
            )
        default_size, default_tokens = default_batch(model.device)
        batch_size = batch_size or default_size
        self._window = context_window(model.config) or torch.inf
        self._suppressed_tokens = tuple(model.generation_config.suppress_tokens or ())
        batch_tokens = max(batch_tokens or default_tokens, batch_size)
        wanted = cache_tokens or int(
            min(batch_size * (self._window + BLOCK_SIZE), MAX_CACHE_TOKENS)
        )
        self._limits = CacheLimits(blocks_for(wanted), batch_size, batch_tokens)
        if cache_tokens is None:
            self._limits = affordable(wrapper, self._limits)
        self.scheduler = policy(*self._limits)
        self.cache_tokens = self._limits.num_blocks * BLOCK_SIZE
        self.last_batch_size = 0
        self.graphs_summary = ""  # on a GPU: their count, memory and time
        self._model_state: object = None
        self._batch_failures: set[type[Exception]] = set()  # those that have been logged
        self._paged: PagedExecutor | None = None
        self._patched: PatchedExecutor | None = None  # with a runner, it is made on first need
        self.refresh()

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.running and not self.scheduler.waiting

    def refresh(self) -> None:
        """If the model has changed, drops the cached prefixes and chooses the executor again.

        Call it only while the engine is idle.
        """
        self.runtime.check()
        self._vocabulary = self.runtime.vocabulary
        model, runner = self.runtime.model, self._runner_choice.get()
        weights = None if isinstance(runner, str) else runner.weight_stamps()
        model_state = runner, model.dtype, model.device, weights
        if model_state == self._model_state:
            return
        layout = cache_layout(None if isinstance(runner, str) else runner.program, self._limits)
        self.scheduler.restart(layout)
        self._model_state = self._paged = self._patched = None
        sizes = layout, self.scheduler.batch_size
        backend = describe_backend(next(model.parameters())) + describe_weights(model)
        if isinstance(runner, str):
            self._patched = PatchedExecutor(self.runtime)
            mode = self._patched.mode.value
            self.path = f"patched layers on {backend}, {mode}; no runner, since {runner}"
        elif runner.is_on_triton:
            from ctx2lora.engine.executors.gpu import GpuExecutor  # which needs triton

            context = blocks_for(int(min(self.cache_tokens, self._window)))
            tokens = min(self.scheduler.batch_tokens, self.cache_tokens)
            self._paged = executor = GpuExecutor(runner, self.runtime.pool, *sizes, tokens, context)
            if model.device.type == "cuda":
                self.graphs_summary = executor.graphs_summary
                logger.info("captured %s", self.graphs_summary)
            graphs = "captured graphs" if model.device.type == "cuda" else "Triton's interpreter"
            self.path = f"the runner on {backend}, with {graphs}"
        else:
            self._paged = PagedExecutor(runner, self.runtime.pool, *sizes)
            self.path = f"the runner on {backend}"
        self.path += tuning_advice(model)
        self._model_state = model_state

    def check_scoring(self, requests: Sequence[Request]) -> None:
        """Refuses prompt logprobs that would take too much memory. Any thread may call this."""
        if self._paged is None and self._patched is not None and not self._patched.takes_chunks:
            most = MAX_LOGITS // self._vocabulary
            if any(each.is_scoring and each.prompt_length > most for each in requests):
                raise Ctx2LoraError(
                    f"this model takes a prompt in one piece, so only one of up to {most} tokens "
                    "can get logprobs"
                )

    def adapter_mismatch(self, request: Request) -> str | None:
        """Why the request cannot run with the adapter that it has leased, if it cannot.

        An adapter can be replaced after a prompt was tokenised for it. Any thread may call this.
        """
        if (adapter := request.adapter) is None:
            return None
        if adapter.text_files != request.text_files:
            return "the adapter was replaced by one that reads text differently; send this again"
        if max(*request.tokens, *request.params.logit_bias, 0) >= (
            size := adapter.vocabulary or self._vocabulary
        ):
            return f"with this adapter, token ids must be between 0 and {size - 1}"
        return None

    def add(self, request: Request) -> None:
        """Queues a request, or ends it at once if it cannot run.

        The caller has leased its adapter, and has checked that it fits the cache.
        """
        has_extras = request.adapter is not None and bool(request.adapter.extras)
        if has_extras and self._patched is None:
            logger.warning(
                "adapters with LoRA on embeddings, saved modules or trainable tokens run on the "
                "patched layers, which are slower than the runner and have no prefix cache"
            )
            try:
                self._patched = PatchedExecutor(self.runtime)
            except Ctx2LoraError as error:
                return self.end(request, "error", str(error))
        request.is_paged = self._paged is not None and not has_extras
        request.suppressed_tokens = self._suppressed_tokens
        self.scheduler.waiting.append(request)

    def end(self, request: Request, reason: str, error: str | None = None) -> None:
        request.finish_reason, request.error = reason, error
        self.scheduler.remove(request)
        self._drop_unused_caches()

    def clear(self) -> None:
        """Drops every request and prefix, whatever state an interrupt has left them in."""
        self.scheduler.restart()
        self.scheduler.waiting.clear()
        self._drop_unused_caches()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Returns the requests that got a token or failed."""
        step = self.scheduler.schedule()
        self.last_batch_size = len(step)
        self._drop_unused_caches()
        advanced: list[Request] = []

        def accept(chosen: Sequence[SampledToken]) -> None:
            advanced.extend(self._append_tokens(chosen))

        try:
            chosen = self._execute(step, accept)
        except Exception as error:
            if not step:  # the GPU has failed in the step before
                raise
            failure = type(error), first_line(error)  # its traceback would hold the step's memory
        else:
            self.last_batch_size = len(step) or len(chosen)
            self.scheduler.settle(has_succeeded=True)
            accept(chosen)
            return advanced
        failed = self._retry_one_by_one(step, accept, *failure)
        self.scheduler.settle(has_succeeded=False)
        return list(dict.fromkeys(advanced + failed))

    def _drop_unused_caches(self) -> None:
        if self._patched is not None:
            self._patched.keep_only(self.scheduler.running)

    def _execute(self, step: Sequence[Scheduled], accept: Accept) -> list[SampledToken]:
        paged = [each for each in step if each.request.is_paged]
        patched = [each for each in step if not each.request.is_paged]
        chosen = self._patched.run(patched) if self._patched else []
        # The runner goes last: on a GPU it returns the previous step's tokens, which a later
        # failure would lose.
        return chosen + (self._paged.run(paged, accept) if self._paged else [])

    def _retry_one_by_one(
        self, step: Sequence[Scheduled], accept: Accept, kind: type[Exception], cause: str
    ) -> list[Request]:
        """Runs a failed step's requests singly, and ends and returns only the one at fault."""
        for each in (each for each in step if each.request.finish_reason is None):
            try:
                if self._paged is not None and each.request.is_paged:
                    self._paged.restore_states(each)
                chosen = self._execute([each], accept)
            except Exception as error:
                logger.exception("a request failed")
                self.end(each.request, "error", first_line(error))
                self.scheduler.restart()  # others may count on the blocks that it did not fill
                return [each.request]
            accept(chosen)
        if kind not in self._batch_failures:
            self._batch_failures.add(kind)
            logger.warning("a batch failed, so its requests ran one at a time: %s", cause)
        return []

    def _append_tokens(self, chosen: Sequence[SampledToken]) -> list[Request]:
        """On a GPU, `chosen` may hold a token for a request that has ended."""
        advanced = []
        for request, token, logprobs in chosen:
            if request.finish_reason is not None:
                continue
            advanced.append(request)
            token = -1 if (request.parent or request).has_nan_scores else token
            try:
                if token >= 0:
                    request.append(token, logprobs)
            except BaseException as error:  # an adapter's tokenizer must not stop the others
                if not is_failure(error):
                    raise
                self.end(request, "error", f"cannot decode token {token}: {first_line(error)}")
                continue
            if refusal := request.matcher and request.matcher.error:
                self.end(request, "error", refusal)
            elif token < 0:
                # On tensor cores, a value that is not finite also spoils the tokens before it.
                keys = request.block_keys(len(request.tokens))
                self.scheduler.blocks.unpublish(keys[request.cached_tokens // BLOCK_SIZE :])
                self.end(request, "error", NOT_FINITE)
            elif request.finish_reason is not None:
                self.end(request, request.finish_reason)
        return advanced
