"""Running prompts through a model and writing down its experts' choices."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch

from ctx2lora.checkpoints.generation_config import PLAIN_DECODING, chat_text, context_window
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.files import user_path
from ctx2lora.io.tables import checked_text
from ctx2lora.io.writing import file_name, new_folder, replacing, require_unused
from ctx2lora.placement.expert_dtype import expert_dtype
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.models import ExpertSize, expert_size
from ctx2lora.placement.traces.prompt_sets import LabelledPrompt, read_prompt_set
from ctx2lora.placement.traces.records import VERSION, VERSION_KEY
from ctx2lora.placement.traces.routing_hooks import RoutingHook, collected, find_hooks, listening
from ctx2lora_kernels.quant import Form, PackedTensor

SHARD_TOKENIZER = "openai-community/gpt2"
_PACKED_DTYPES: dict[int, str] = {
    Form.INT4: "int4",
    Form.INT8: "int8",
    Form.TABLE4: "fp4",
    Form.FLOAT8: "fp8",
}
Prompts = str | os.PathLike[str] | Iterable[str | tuple[str, str]]


class Encoded(NamedTuple):
    ids: Ints
    label: str


def record(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    output: str | os.PathLike[str],
    *,
    decode_steps: int = 64,
    batch_size: int = 8,
    limit: int | None = None,
    max_prompt_tokens: int | None = None,
    chat: bool = True,
    shard_tokenizer: str = SHARD_TOKENIZER,
    progress: Callable[[str], object] | None = None,
) -> int:
    """Decode greedily, and write a record for each request to a `.tar.gz` or a folder.

    `prompts` is a file, or texts, or pairs of text and label. Returns the number of requests.
    """
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise Ctx2LoraError(f"recording needs a decoder-only model, not {type(model).__name__}")
    hooks = find_hooks(model)
    steps = require_whole("decode_steps", decode_steps, 0)
    size = require_whole("batch_size", batch_size)
    for name, value in (("limit", limit), ("max_prompt_tokens", max_prompt_tokens)):
        require_whole(name, 1 if value is None else value)
    config = model.config.get_text_config()
    room = context_window(model.config)
    encode = _encoder(tokenizer, chat, shard_tokenizer, max_prompt_tokens)
    requests = []
    for prompt in islice(_labelled(prompts), limit):  # all are checked before any is run
        with prefixed(prompt.place):
            if not (ids := encode(prompt.content)):
                raise Ctx2LoraError("the prompt has no tokens")
            if room is not None and len(ids) + steps > room:
                raise Ctx2LoraError(
                    f"{len(ids)} tokens and {steps} steps are over the model's {room}; "
                    "limit the prompt's tokens"
                )
            requests.append(Encoded(np.array(ids, np.int32), prompt.label))
    if not requests:
        raise Ctx2LoraError("there are no prompts")

    stated = {
        VERSION_KEY: VERSION,
        "num_layers": getattr(config, "num_hidden_layers", None),
        "num_experts": next(iter(hooks.values())).experts,
        "expert_size": _expert_size(model)._asdict(),
    }
    keys, folder = list(map(str, hooks)), file_name(Path(model.name_or_path).name or "model")
    with _writer(user_path(output), folder) as write:
        for start in range(0, len(requests), size):
            if progress is not None:
                progress(f"Recording request {start + 1} of {len(requests)}")
            batch = requests[start : start + size]
            choices = _run(model, hooks, [request.ids for request in batch], steps)
            for number, (request, chosen) in enumerate(zip(batch, choices, strict=True), start):
                tokens = [dict(zip(keys, token, strict=True)) for token in chosen.tolist()]
                fields = {
                    "dataset": request.label,
                    "prefill_steps": tokens[: len(request.ids)],
                    "decode_steps": tokens[len(request.ids) :],
                }
                name = f"{file_name(request.label)}_req{number:05}.json"
                write(name, orjson.dumps(stated | fields))
    return len(requests)


def _expert_size(model: Any) -> ExpertSize:
    """The dtype is that of the experts as they are loaded."""
    config = model.config.to_dict() | {"dtype": str(model.dtype).removeprefix("torch.")}
    packed = (each for each in model.parameters() if isinstance(each, PackedTensor))
    stack = next((each for each in packed if each.dim() == 3), None)
    dtype = expert_dtype(config, {}, [0]) if stack is None else _PACKED_DTYPES[stack.weight.form]
    return expert_size(config, dtype)


def _labelled(prompts: Prompts) -> Iterator[LabelledPrompt]:
    if isinstance(prompts, str | os.PathLike):
        yield from read_prompt_set(user_path(prompts))
        return
    for number, prompt in enumerate(prompts, 1):
        text, label = prompt if isinstance(prompt, tuple) else (prompt, "prompts")
        place = f"prompt {number}"
        yield LabelledPrompt(place, checked_text(text, place), checked_text(label, "a label"))


def _encoder(
    tokenizer: Any, chat: bool, shard_tokenizer: str, limit: int | None
) -> Callable[[str | list[int]], list[int]]:
    encode = partial(tokenizer.encode, verbose=False)

    @cache
    def load_shard_tokenizer() -> tuple[Any, bool]:
        loaded = load_tokenizer(shard_tokenizer)
        return loaded, loaded.get_vocab() == tokenizer.get_vocab()

    def encoded(content: str | list[int]) -> list[int]:
        if isinstance(content, list):  # running text, which is no turn of a chat
            source, is_same = load_shard_tokenizer()
            if not 0 <= min(content) <= max(content) < len(source):
                raise Ctx2LoraError(f"the shard has ids that {shard_tokenizer} lacks")
            return list(content if is_same else encode(source.decode(content)))[:limit]
        if not chat or tokenizer.chat_template is None:
            return list(encode(content))[:limit]
        if limit is not None and len(ids := encode(content, add_special_tokens=False)) > limit:
            content = tokenizer.decode(ids[:limit])  # the template's end has to stay
        return list(encode(chat_text(tokenizer, content), add_special_tokens=False))

    return encoded


def generate_greedily(model: Any, prompts: Sequence[Ints], steps: int) -> torch.Tensor:
    """Returns the prompts, padded on the left, with the tokens that follow them."""
    width = max(map(len, prompts))
    ids = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    mask = np.arange(width) >= np.array([width - len(prompt) for prompt in prompts])[:, None]
    tokens: torch.Tensor = model.generate(
        input_ids=torch.tensor(ids, dtype=torch.long, device=model.device),
        attention_mask=torch.tensor(mask, dtype=torch.long, device=model.device),
        max_new_tokens=steps + 1,  # the prefill gives the first
        do_sample=False,
        **PLAIN_DECODING,
        use_cache=True,
        return_dict_in_generate=False,
        disable_compile=True,
        pad_token_id=model.generation_config.pad_token_id or 0,
    )
    return tokens


def _run(
    model: Any, hooks: dict[int, RoutingHook], prompts: Sequence[Ints], steps: int
) -> list[Ints]:
    """[tokens, layers, k] for each prompt, without padding or anything from its end token on."""
    with listening(hooks):
        tokens = generate_greedily(model, prompts, steps).cpu().numpy()
    choices = collected(hooks, len(prompts), tokens.shape[1] - 1).numpy()
    width, ends = max(map(len, prompts)), model.generation_config.eos_token_id
    has_ended = np.isin(tokens[:, width:-1], [] if ends is None else ends).cumsum(1) > 0
    return [
        row[width - len(prompt) : width + np.count_nonzero(~ended)]
        for row, prompt, ended in zip(choices, prompts, has_ended, strict=True)
    ]


@contextmanager
def _writer(output: Path, folder: str) -> Iterator[Callable[[str, bytes], object]]:
    """Nothing appears before the end, since a part of a trace would read as a whole one."""
    if not output.name.lower().endswith((".tar.gz", ".tgz")):
        with new_folder(output) as temporary:
            yield lambda name, data: (temporary / name).write_bytes(data)
        return

    with (
        replacing(output) as temporary,
        tarfile.open(temporary, "w:gz", compresslevel=3) as archive,
    ):
        require_unused(output)

        def write_member(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

        yield write_member
