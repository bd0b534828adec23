"""What the LoRA op cannot express: replaced tensors, trainable tokens, and LoRA on embeddings.

A hook on the module rewrites the output rows of each adapter that has any of these. Only modules
that some adapter needs it for get one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx2lora.adapters.residents import EXTRA_LORA
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.layout import RowsLost
from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace, with_tensors
from ctx2lora.model.patch.watch import OptionalHook
from ctx2lora.model.sites import Site, direct_tensors
from ctx2lora_kernels.core import choose_backend
from ctx2lora_kernels.lora import LoraWeights, project

# Keys among an Extra's tensors. They have a dot, so they cannot clash with a module's tensors.
TOKEN_IDS, TOKEN_ROWS = "tokens.ids", "tokens.rows"
# For a vocabulary of another size: an empty tensor whose length is that size, and the rows of the
# new tokens.
SIZE, NEW_ROWS = "vocabulary.size", "vocabulary.rows"
(_DOWN, _UP, _SCALE), _GAIN, _BIAS = EXTRA_LORA, "lora.gain", "lora.bias"


def lora_tensors(weights: LoraWeights, dtype: torch.dtype) -> dict[str, Tensor]:
    """LoRA as extras. The factors are transposed, so that an embedding can look up rows of A."""
    vectors = {_SCALE: torch.tensor(weights.scale), _GAIN: weights.gain, _BIAS: weights.bias}
    present = {name: vector.float() for name, vector in vectors.items() if vector is not None}
    return present | {_DOWN: weights.a.T.to(dtype), _UP: weights.b.T.to(dtype)}


def is_lookup(module: nn.Module) -> bool:
    """Whether the module gives the rows of its weight, perhaps times its `embed_scale`."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return False
    scale = getattr(module, "embed_scale", None)
    is_scaled = scale is not None and torch.as_tensor(scale).numel() == 1
    return is_scaled or type(module).forward is nn.Embedding.forward


class NewTokensForward(ForwardOverride):
    """Clamps the token ids that the embedding lacks. Its `ExtrasHook` then fills in their rows."""

    def __init__(self, module: nn.Embedding, current: CurrentBatch) -> None:
        self._last, self._current = module.num_embeddings - 1, current
        super().__init__(module)

    def forward(self, ids: Tensor) -> Any:
        batch = self._current.batch
        is_wider = batch is not None and batch.vocabulary > self._last
        return self.original(ids.clamp(max=self._last) if is_wider else ids)


class ExtrasHook(OptionalHook):
    def __init__(self, site: Site, current: CurrentBatch) -> None:
        self.module, self.site, self._current = site.module, site, current
        self.is_resized = False  # whether some adapter has another number of tokens for it
        self.gives_labels = False  # whether it is a classifier's head, whose size may differ

    def register(self) -> object:
        return self.module.register_forward_hook(self.hook, prepend=True, with_kwargs=True)

    def hook(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        self._current.refuse_lost_recomputation()
        batch, site = self._current.batch, self.site
        if batch is None or not batch.has_extras(site.path):
            return None
        outputs = list(output) if isinstance(output, tuple) else [output]
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if x is None or not all(isinstance(each, Tensor) for each in outputs):
            raise Ctx2LoraError(f"{site.path} does not map tensors to tensors, so it cannot adapt")
        # Positions may be given once for all the rows.
        if (rows := batch.shared_by(site, x)) and is_lookup(module):
            x = x.expand(rows, *x.shape[1:])
            args, kwargs, outputs = (x,), {}, [outputs[0].expand(rows, *outputs[0].shape[1:])]
        parts = batch.extras_for(site, x)
        if parts and (leading := len(parts[0][0])):
            # Positions may come back as one row for all.
            if any(each.dim() < 3 and len(each) != len(x) for each in outputs):
                raise RowsLost(f"{site.path} does not answer by row")
            outputs = [each.expand(*x.shape[:leading], *each.shape[leading:]) for each in outputs]
        base, device = outputs, outputs[0].device
        outputs = [each.clone() for each in outputs] if parts else outputs
        if is_head := self.is_resized and batch.vocabulary > 0 and isinstance(module, nn.Linear):
            outputs = [_widened(outputs[0], max(batch.vocabulary, module.out_features))]
        for index, tensors in parts:

            def select(value: Any, index: Any = index) -> Any:
                if not isinstance(value, Tensor):
                    return value
                leading = len(index)
                is_by_row = value is x or (
                    value.dim() > leading and value.shape[:leading] == x.shape[:leading]
                )
                return value.to(device)[index] if is_by_row else value.to(device)

            with self._current.set(None):
                redone = _redo(
                    module,
                    {name: tensor.to(device) for name, tensor in tensors.items()},
                    [select(each) for each in args],
                    {name: select(each) for name, each in kwargs.items()},
                    [each[index] for each in base],
                )
            if is_head:
                redone = [_widened(redone[0], outputs[0].shape[-1])]
            if self.gives_labels and redone[0].shape[-1] != outputs[0].shape[-1]:
                # The call has checked that every row has a head of this size.
                outputs = [base[0].new_zeros(*base[0].shape[:-1], redone[0].shape[-1])]
            for whole, part in zip(outputs, redone, strict=True):
                whole[index] = part.to(whole.dtype)
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]


def _widened(logits: Tensor, width: int) -> Tensor:
    """Pads with minus infinity, so that a row never picks a token that its adapter lacks."""
    return F.pad(logits, (0, width - logits.shape[-1]), value=-torch.inf)


def _redo(
    module: Any,
    tensors: dict[str, Tensor],
    args: Any,
    kwargs: dict[str, Any],
    outputs: list[Tensor],
) -> list[Tensor]:
    """Computes the outputs of one adapter's rows, given the base model's `outputs` for them."""
    x = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    weights, is_embedding = direct_tensors(module), isinstance(module, nn.Embedding)
    if SIZE in tensors and is_embedding:  # padding may be another adapter's token
        args, kwargs = [x := x.clamp(max=len(tensors[SIZE]) - 1)], {}
    if replaced := weights.keys() & tensors:
        weights |= {name: tensors[name].to(weights[name].dtype) for name in replaced}
        outputs = _run_with(module, weights, x, args, kwargs)
    out, embed_scale = outputs[0], getattr(module, "embed_scale", 1.0)
    if NEW_ROWS in tensors:
        rows = tensors[NEW_ROWS].to(out.dtype)
        shared = len(tensors[SIZE]) - len(rows)
        if not is_embedding:
            out = torch.cat([out[..., :shared], F.linear(x, rows)], -1)
        elif len(rows):
            scaled = rows[(x - shared).clamp(min=0)] * torch.as_tensor(embed_scale).to(out)
            out = torch.where((x >= shared)[..., None], scaled, out)
    if TOKEN_IDS in tensors:
        ids, rows = tensors[TOKEN_IDS], tensors[TOKEN_ROWS].to(out.dtype)
        if is_embedding:
            is_trained, which = (x[..., None] == ids).max(-1)
            scaled = rows[which] * torch.as_tensor(embed_scale).to(out)
            out = torch.where(is_trained[..., None], scaled, out)
        else:
            bias = weights["bias"][ids] if "bias" in weights else None
            out = out.index_copy(-1, ids, F.linear(x, rows, bias))
    if _DOWN in tensors:
        down, scale = tensors[_DOWN], tensors[_SCALE]
        low = down[x].float() * embed_scale if is_embedding else x.float() @ down.float()
        out = out + (low * scale) @ tensors[_UP].float()
        out = out * tensors[_GAIN] if _GAIN in tensors else out
        out = out + tensors[_BIAS] if _BIAS in tensors else out
    return [out, *outputs[1:]]


def _run_with(
    module: Any, tensors: dict[str, Tensor], x: Tensor, args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    forward = type(module).forward
    is_linear = forward is nn.Linear.forward and x.dtype == tensors["weight"].dtype
    if is_linear and kernels_can_replace(x):
        return project(x, [tensors["weight"]], [tensors.get("bias")], None, choose_backend(x))
    twin = with_tensors(module, tensors)
    if is_lookup(twin):
        twin.padding_idx = None  # it only matters to gradients, and may lie past a shorter table
    output = forward(twin, *args, **kwargs)
    return list(output) if isinstance(output, tuple) else [output]
