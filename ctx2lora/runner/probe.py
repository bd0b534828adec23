"""Whether a model computes what its family has read.

The model itself may be too large or too coarsely rounded to compare. So a narrow twin is built from
its config, in float64, with all of its layers and with random weights. The twin's own forward must
give what the reference executor gives for the twin's program.
"""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.errors import first_line, only_errors_logged
from ctx2lora.model.patch.registry import Patch
from ctx2lora.runner.reader import Reader
from ctx2lora_kernels.step import (
    Chunk,
    Op,
    Program,
    SequenceInfo,
    Unsupported,
    new_cache,
    pack_step,
    reference_step,
)

FLASH_ATTENTION = ("flash_attention_2", "flash_attention_3")  # they compute what "eager" does
MAX_TWIN_BYTES = 128 << 20

_TOKENS = 7
# The first row is cut into two chunks. The second ends with one token on a cache, as in decode.
_CUTS = (4, 6)
# transformers computes norms and softmaxes in fp32, whatever the model's dtype.
_TOLERANCE = 3e-5
# Large values show a clamp. The projection after them hides them from the rest.
_GAINS = {"q_proj": 3, "v_proj": 1e3, "o_proj": 3e-4, "gate_proj": 10, "gate_up_proj": 10}
_GAINS |= {"down_proj": 1e-2}


@torch.inference_mode(False)
@torch.no_grad()
def confirm(model: Any, family: Reader) -> None:
    """Raises `Unsupported`, which names the first projection at which the two differ."""
    twin = narrow_twin(model, family)
    _randomise(twin)
    with only_errors_logged("ctx2lora"):
        patch = Patch(twin)
    reader = type(family)(twin, patch)
    try:
        program = reader.read()
    except Unsupported as reason:  # the family's narrow sizes do not suit this model
        raise _does_not_run(model, reason) from reason
    patch.remove()

    # Some models treat far positions differently.
    far = max(reader.config.max_position_embeddings - _TOKENS, 0)
    ids = torch.arange(_TOKENS, device="cpu")
    token_ids, positions = torch.stack([ids, ids.flip(0)]), torch.stack([ids, ids + far])
    theirs = _their_values(twin, reader, program, token_ids, positions)

    def compare(tokens: list[int], op: Op, ours: Tensor) -> Tensor:
        """Later ops go on from transformers' value, or a deep twin would magnify its rounding."""
        if op not in theirs:
            return ours
        expected = theirs[op][tokens] if len(theirs[op]) == token_ids.numel() else None
        if expected is None or not _agree(ours, expected):
            raise Unsupported(_describe_difference(twin, reader, program, op))
        return expected

    cache = new_cache(program, len(_CUTS))
    infos: list[SequenceInfo | None] = [None] * len(_CUTS)
    if program.needs_sequence_info:
        are_long = positions[:, -1] >= (program.rope_limit or torch.inf)
        infos = [SequenceInfo(row, row, is_long=each) for row, each in enumerate(are_long.tolist())]
    for spans in ([range(cut) for cut in _CUTS], [range(cut, _TOKENS) for cut in _CUTS]):
        chunks = [
            Chunk(
                token_ids[row, span].tolist(),
                span.start,
                [[row]] * len(program.windows),
                info=infos[row],
            )
            for row, span in enumerate(spans)
        ]
        tokens = [row * _TOKENS + token for row, span in enumerate(spans) for token in span]
        step = pack_step(chunks)._replace(positions=positions.flatten()[tokens])
        reference_step(program, cache, step, None, partial(compare, tokens))


def _their_values(
    twin: Any, reader: Reader, program: Program, token_ids: Tensor, positions: Tensor
) -> dict[Op, Tensor]:
    """The logits and each linear layer's output, as [tokens, columns], by the program's op."""
    rows: dict[Op, list[Tensor]] = defaultdict(list)

    def keep(op: Op, _module: nn.Module, _inputs: Any, out: Tensor) -> None:
        rows[op].append(out.flatten(0, -2).clone())  # the model may change it in place

    for op, part in reader.projections.items():
        if isinstance(part.module, nn.Linear):
            part.module.register_forward_hook(partial(keep, op))
    logits = []
    # Each row runs alone, since LongRoPE chooses its frequencies for a whole batch.
    for ids, at in zip(token_ids[:, None], positions[:, None], strict=True):
        try:
            with only_errors_logged("transformers"):  # such as that the twin's own kernels are slow
                out = twin(input_ids=ids, position_ids=at, use_cache=False, return_dict=True)
        except Exception as error:  # only transformers' code runs here
            raise _does_not_run(twin, error) from error
        logits.append(out.logits[0].double())
    rows[program.logits.source] = logits
    return {op: torch.cat(parts) for op, parts in rows.items()}


def _describe_difference(twin: Any, reader: Reader, program: Program, op: Op) -> str:
    """Names the stretch in which the two part, and a weight that the family has not read."""
    paths = [part.path for part in reader.projections.values()]
    paths = ["the embedding", *paths, "the logits"]
    index = [*reader.projections, op].index(op)
    reason = (
        f"{type(twin).__name__} differs from the family {type(reader).__name__} "
        f"between {paths[index]} and {paths[index + 1]}"
    )
    read = set(program.tensors)
    weights = reader.body.module.named_parameters(reader.body.path)
    unread = next((name for name, weight in weights if weight not in read), None)
    return f"{reason}; the family does not read {unread}" if unread else reason


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


def _randomise(twin: Any) -> None:
    generator = torch.Generator().manual_seed(0)
    for module in twin.get_decoder(), twin.get_output_embeddings():
        for name, parameter in module.named_parameters():
            gain = next((gain for part, gain in _GAINS.items() if part in name.split(".")), 1)
            width = parameter.shape[-1] if parameter.dim() > 1 else 1
            parameter.normal_(std=gain * width**-0.5, generator=generator)


def narrow_twin(model: Any, family: Reader) -> Any:
    """Its decoder and its head have memory, and no values yet. Other parts have no memory."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    family.narrow(text)
    config._experts_implementation = "eager"
    if text._attn_implementation in FLASH_ATTENTION:
        config._attn_implementation = "eager"
    try:
        with torch.device("meta"):
            twin = type(model)(config).eval()
    except Exception as error:  # only transformers' code runs here
        raise _does_not_run(model, error) from error

    parts = twin.get_decoder(), twin.get_output_embeddings()
    size = sum(8 * parameter.numel() for part in parts for parameter in part.parameters())
    if size > MAX_TWIN_BYTES:
        raise Unsupported(
            f"{type(model).__name__} cannot be made narrow enough to check: "
            f"the twin would take {size >> 20} MiB"
        )
    originals = dict(model.named_modules())
    for part in parts:
        part.to(torch.float64).to_empty(device="cpu")
    used = {module for part in parts for module in part.modules()}
    for path, module in twin.named_modules():
        if module in used:
            _take_settings(module, originals.get(path), path)
    return twin


def _does_not_run(model: Any, error: Exception) -> Unsupported:
    return Unsupported(f"a narrow {type(model).__name__} does not run: {first_line(error)}")


def _take_settings(twin: nn.Module, original: nn.Module | None, path: str) -> None:
    """Copies whatever may have been changed after the model was built, except sizes."""
    if original is None or type(twin) is not type(original):
        raise Unsupported(f"{path} is no longer a {type(twin).__name__}")
    for name, value in vars(original).items():
        if isinstance(value, float | bool | str) and not name.startswith("_"):
            vars(twin)[name] = value
    for name, buffer in original.named_buffers(recurse=False):
        if buffer.is_meta or not buffer.any():  # zeros would hide a bias
            buffer = torch.linspace(0.1, 1, buffer.numel(), device="cpu").view(buffer.shape)
        setattr(twin, name, buffer.to("cpu", copy=True))
