"""The forward of a recognised router."""

import logging
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace
from ctx2lora.model.patch.router_rules import SELECTION_BIAS, Router, recognise, settings_of
from ctx2lora.model.sites import Site
from ctx2lora_kernels.backends import choose_backend
from ctx2lora_kernels.lora import project
from ctx2lora_kernels.routing import route_op

logger = logging.getLogger("ctx2lora")


def find_routers(modules: dict[str, nn.Module], experts_paths: Iterable[str]) -> dict[str, Router]:
    """The recognised routers beside the given experts. The others are named in a notice."""
    found, kept = {}, set()
    for block in (path.rpartition(".")[0] for path in experts_paths):
        paths = [
            path
            for name in ("gate", "router")
            if (path := f"{block}.{name}".lstrip(".")) in modules
        ]
        router = _recognised(modules[paths[0]]) if paths else None
        if router is None:
            kept.add(type(modules[paths[0] if paths else block]).__name__)
        else:
            found[paths[0]] = router
    for name in sorted(kept):
        logger.warning("%s keeps its own routing: the fused router does not match it exactly", name)
    return found


def _recognised(module: nn.Module) -> Router | None:
    if isinstance(module, nn.Linear) or type(getattr(module, "weight", None)) is not nn.Parameter:
        return None
    return recognise(module) if ForwardOverride(module).original_is(type(module).forward) else None


class RouterForward:
    def __init__(self, site: Site, router: Router, current: CurrentBatch) -> None:
        self._site, self._current = site, current
        self._router: Router | None = router
        self._settings = settings_of(site.module)
        self.override = ForwardOverride(site.module)
        self.override.install(self.forward)

    def router(self) -> Router | None:
        module = self._site.module
        if (settings := settings_of(module)) != self._settings:  # someone changed top_k, say
            self._router, self._settings = recognise(module), settings
        return self._router

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._site.module
        x = hidden_states.flatten(0, -2)
        weight, bias = module._parameters["weight"], module._parameters.get("bias")
        batch, router = self._current.batch, self.router()
        lora = None if batch is None else batch.lora_for([self._site], x)
        is_ours = router is not None and not args and not kwargs
        if lora is None and not (
            is_ours and not module.training and kernels_can_replace(x, weight, bias)
        ):
            return self.override.original(hidden_states, *args, **kwargs)
        if router is None or not is_ours:
            raise Ctx2LoraError(f"{self._site.path} no longer routes as it did when it was patched")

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
