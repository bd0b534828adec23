"""The forward of a router: fused if it is recognised, and otherwise its own with LoRA added."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.linear import with_deltas
from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace, runs_forward
from ctx2lora.model.patch.router_rules import SELECTION_BIAS, Router, recognise, routing_settings
from ctx2lora.model.sites import Site, weight_shape
from ctx2lora_kernels.core import choose_backend, needs_grad
from ctx2lora_kernels.lora import LoraArgs, Trainable, project
from ctx2lora_kernels.moe import route_op

logger = logging.getLogger("ctx2lora")
_NAMES = ("gate", "router")


def find_routers(
    modules: dict[str, nn.Module], experts_paths: Iterable[str]
) -> dict[str, Router | None]:
    """The routers that hold their own weight. One that no fused router matches has None."""
    found: dict[str, Router | None] = {
        path: None
        for path, module in modules.items()
        if path.rpartition(".")[2] in _NAMES
        and f"{path.rpartition('.')[0]}.experts".lstrip(".") in modules
        and _holds_matrix(module)
    }
    kept = set()
    for block in (path.rpartition(".")[0] for path in experts_paths):
        paths = [path for name in _NAMES if (path := f"{block}.{name}".lstrip(".")) in modules]
        if paths and (router := _recognised(modules[paths[0]])) is not None:
            found[paths[0]] = router
        else:
            kept.add(type(modules[paths[0] if paths else block]).__name__)
    for name in sorted(kept):
        logger.warning("%s keeps its own routing: the fused router does not match it exactly", name)
    return found


def _holds_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return weight_shape(module) is None and type(weight) is nn.Parameter and weight.dim() == 2


def _recognised(module: nn.Module) -> Router | None:
    return recognise(module) if _holds_matrix(module) and runs_forward(module) else None


class _AdaptedProduct(TorchFunctionMode):
    """Adds the deltas where a router's own forward passes its weight to `F.linear`."""

    def __init__(
        self, weight: Tensor, tokens: int, lora: LoraArgs | None, trainable: Trainable | None
    ) -> None:
        super().__init__()
        self._weights, self._tokens, self._lora = [weight], tokens, lora
        self._trainable, self.count = trainable, 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        if func in (Tensor.to, Tensor.float, Tensor.type) and self._is_weight(args[0]):
            self._weights.append(out)
        elif func is F.linear and len(args) > 1 and self._is_weight(args[1]):
            x = args[0].flatten(0, -2)
            if self._lora is not None and len(x) == self._tokens:
                base, x = out.flatten(0, -2), x.to(out.dtype)
                out = with_deltas(base, x, self._lora, self._trainable).view(out.shape)
                self.count += 1
        return out

    def _is_weight(self, value: object) -> bool:
        return any(value is each for each in self._weights)


class RouterForward(ForwardOverride):
    def __init__(self, site: Site, router: Router | None, current: CurrentBatch) -> None:
        self._site, self._current = site, current
        self._router = router
        self._settings = routing_settings(site.module)
        super().__init__(site.module)

    def router(self) -> Router | None:
        """Recognises the module again if a setting such as `top_k` has been changed."""
        if (settings := routing_settings(self.module)) != self._settings:
            self._router, self._settings = recognise(self.module), settings
        return self._router

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        x = hidden_states.flatten(0, -2)
        weight, bias = module._parameters["weight"], module._parameters.get("bias")
        self._current.refuse_lost_recomputation()
        batch, router = self._current.batch, self.router()
        lora = None if batch is None else batch.lora_for([self._site], x)
        if router is None and torch.compiler.is_compiling() and batch and not batch.adapts_router:
            lora = None  # compiled code gets tables for every site, adapted or not
        is_ours = router is not None and not args and not kwargs
        if lora is None and not (
            is_ours and not module.training and kernels_can_replace(x, weight, bias)
        ):
            return self.original(hidden_states, *args, **kwargs)
        trainable = None if batch is None else batch.trainable_for([self._site])[0]
        if router is None or not is_ours or trainable or needs_grad((x, weight, bias)):
            with _AdaptedProduct(weight, len(x), lora, trainable) as product:
                output = self.original(hidden_states, *args, **kwargs)
            if product.count != 1:
                raise Ctx2LoraError(
                    f"{self._site.path} does not apply its weight as a linear layer does, so LoRA "
                    "cannot adapt it; merge this adapter into the model"
                )
            return output

        if router.multiplies_in_fp32:
            x = x.float()
        if weight.dtype != x.dtype:
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        backend = choose_backend(x)
        (logits,) = project(x, [weight], [bias], lora, backend)
        selection_bias = module._buffers.get(SELECTION_BIAS, module._parameters.get(SELECTION_BIAS))
        selection_bias = None if selection_bias is None else selection_bias.float()
        weights, ids = route_op(backend, logits, selection_bias, router.rule)
        logits = logits.float() if router.returns_fp32_logits else logits
        weights = weights if router.returns_fp32_weights else weights.to(hidden_states.dtype)
        return (ids, weights, logits) if router.returns_ids_first else (logits, weights, ids)
