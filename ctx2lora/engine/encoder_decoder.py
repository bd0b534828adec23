"""`ctx2lora generate` for a model with an encoder, such as T5, which the scheduler cannot run."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ctx2lora.checkpoints.generation_config import PLAIN_DECODING
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.inputs import InputProcessors
from ctx2lora.engine.request import Request
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel

# Below this, dividing the logits can overflow, and the choice is the greedy one anyway.
MIN_TEMPERATURE = 1e-5


class EncoderDecoderEngine(Engine):
    """Text is read and written as in `Engine`, but transformers' loop runs static batches."""

    def __init__(self, model: MultiLoraModel, tokenizer: Any, *, batch_size: int) -> None:
        self.model, self.tokenizer, self._batch_size = model, tokenizer, batch_size
        self._processors = InputProcessors(model.runtime, tokenizer)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Ctx2LoraError("a model with an encoder takes only the options of `answer`")

    def _run(
        self, requests: Sequence[Request], names: Sequence[Any], on_finish: Callable[[], object]
    ) -> None:
        for start in range(0, len(requests), self._batch_size):
            batch = slice(start, start + self._batch_size)
            params, options = requests[start].params, dict[str, Any](do_sample=False)
            if params.temperature >= MIN_TEMPERATURE:
                options = {"do_sample": True, "top_k": 0}
                options |= {"temperature": params.temperature, "top_p": params.top_p}
            rows = self.model.generate(
                **self._padded([each.tokens for each in requests[batch]], side="right"),
                **PLAIN_DECODING,
                **options,
                adapter_names=names[batch],
                max_new_tokens=params.max_new_tokens,
                return_dict_in_generate=False,
                pad_token_id=self.tokenizer.pad_token_id,
            )
            for request, row in zip(requests[batch], rows.tolist(), strict=True):
                for token in row[1:]:  # after the decoder's start token
                    if request.finish_reason is None:
                        request.append(token)
                request.finish_reason = request.finish_reason or "stop"
                on_finish()
