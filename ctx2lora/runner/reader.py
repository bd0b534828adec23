"""What every family uses to read a transformers decoder into a program.

A family is a subclass of `Reader`. What it reads is a guess until `probe.py` has confirmed it.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.heterogeneity import AmbiguousGlobalPerLayerAttributeError
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ctx2lora.model.patch.experts import is_patched_experts, stacked_weights, weight_names
from ctx2lora.model.patch.norm import FusedNorm
from ctx2lora.model.patch.overrides import installed_on
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.router import RouterForward
from ctx2lora.model.patch.router_rules import SELECTION_BIAS
from ctx2lora_kernels.moe import checked_rule
from ctx2lora_kernels.step import (
    Activation,
    Op,
    Program,
    Unsupported,
    View,
    activate,
    program as ops,
)

# Dynamic NTK is missing, since its frequencies change with every token past its limit.
_ROTARY_RULES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


class Part:
    """A module and its path. An attribute that it lacks refuses the model by name."""

    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path

    def __getattr__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise Unsupported(f"{self} has no {name}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        try:
            value = getattr(self.module, name, None)
        except AmbiguousGlobalPerLayerAttributeError:
            raise Unsupported(f"its {name} differs from layer to layer") from None
        if isinstance(value, nn.Module):
            return Part(value, f"{self.path}.{name}".lstrip("."))
        return default if value is None else value

    def __iter__(self) -> Iterator["Part"]:
        return (self.get(name) for name in self.module._modules)

    def __str__(self) -> str:
        return f"{self.path or 'the model'} ({type(self.module).__name__})"


class Reader:
    """Each method adds ops to the program, and returns a view of the last one's value."""

    # The sizes that the probe's twin gets, where the config has them.
    narrow_sizes: ClassVar[dict[str, int]] = {}
    # Whether the model's code takes the hidden size for the width of all the heads together.
    heads_span_hidden: ClassVar[bool] = False
    # Whether its `generate` computes the keys again at LongRoPE's limit, as the runner would.
    recomputes_long_keys: ClassVar[bool] = False

    def __init__(self, model: Any, patch: Patch) -> None:
        paths = {module: path for path, module in model.named_modules()}
        body, head = model.get_decoder(), model.get_output_embeddings()
        if head is None:
            raise Unsupported(f"{type(model).__name__} has no language-model head")
        self.body, self.lm_head = Part(body, paths[body]), Part(head, paths[head])
        self.config = Part(model.config.get_text_config(), "the config")
        self.outer_config = model.config  # which is `config` too, unless the model has towers
        self.projections: dict[Op, Part] = {}  # for the probe, which compares each of them
        self._sites = {(site.module, site.parameter): site.index for site in patch.sites}
        self._ops: list[Op] = []
        self._last_part = self.body
        self._rotaries: dict[str, ops.Rotary] = {}
        self._rope_limit: int | None = None

    def narrow(self, config: Any) -> None:
        """Changes a copy of the text config into that of the probe's twin."""
        settings = vars(config)
        # Heads keep their width, since the rotary frequencies depend on it.
        if not settings.get("head_dim"):
            settings["head_dim"] = self.config.hidden_size // self.config.num_attention_heads
        settings |= {name: size for name, size in self.narrow_sizes.items() if settings.get(name)}
        settings["pad_token_id"] = 0
        if self.heads_span_hidden:
            settings["hidden_size"] = settings["num_attention_heads"] * settings["head_dim"]

    def logits(self) -> View:
        """The whole decoder, from the token ids on."""
        raise NotImplementedError

    def read(self) -> Program:
        try:
            self.logits()
        except ops.ShapeError as error:
            raise Unsupported(f"at {self._last_part}, {error}") from error
        return Program(self._ops, self._rope_limit)

    def emit(self, op: Op) -> View:
        self._ops.append(op)
        return op.out

    def add(self, x: View, y: View) -> View:
        return self.emit(ops.Add(x, y))

    def multiply(self, x: View, y: View | Tensor | float) -> View:
        if isinstance(y, int | float):
            return x if y == 1 else self.emit(ops.Multiply(x, float(y)))
        return self.emit(ops.Multiply(x, y))

    def embed(
        self, embedding: Part, scale: float = 1.0, placeholders: ops.Placeholders | None = None
    ) -> View:
        """Gemma's embeddings carry a scale of their own, which is rounded to their dtype."""
        own_scale = torch.as_tensor(embedding.get("embed_scale", 1)).to(embedding.weight.dtype)
        return self.emit(ops.Embed(embedding.weight, float(own_scale) * scale, placeholders))

    def project(self, x: View, linear: Part, in_fp32: bool = False) -> View:
        self._last_part = linear
        site = self._site(linear, "weight")
        op = ops.Project(x.flat(), ops.Linear(linear.weight, linear.get("bias"), site), in_fp32)
        self.projections[op] = linear
        return self.emit(op)

    def norm(self, x: View, norm: Part | None, offset: float | None = None) -> View:
        """An RMSNorm over each head of `x`. Without a norm, `x` stays as it is."""
        if norm is None:
            return x
        self._last_part, weight = norm, norm.get("weight")
        if offset is None and weight is not None:
            if not isinstance(fused := installed_on(norm.module), FusedNorm):
                raise Unsupported(f"{norm} is not a plain RMSNorm")
            offset = fused.offset
        epsilon = norm.get("variance_epsilon") or norm.eps
        return self.emit(ops.Norm(x, ops.RmsNorm(weight, offset or 0.0, epsilon)))

    def activate(self, x: View, activation: Part | Activation, cap: float = 0.0) -> View:
        name = activation if isinstance(activation, str) else _recognise_activation(activation)
        return self.emit(ops.Activate(x, name, cap))

    @property
    def rotary_module(self) -> Part | None:
        """In transformers 5.17, LFM2's MoE has the second name."""
        found: Part | None = self.body.get("rotary_emb") or self.body.get("pos_emb")
        return found

    def rotary(self, layer_type: str) -> ops.Rotary:
        """Some models keep a rule and frequencies for each type of layer."""
        module = self.rotary_module or self.body.rotary_emb
        rule, prefix = module.rope_type, ""
        if isinstance(rule, dict):
            rule, prefix = rule.get(layer_type), f"{layer_type}_"
        if rule not in _ROTARY_RULES or (rule == "longrope" and prefix):
            raise Unsupported(f"{module} follows the rule {rule!r}")
        if prefix not in self._rotaries:
            scale = getattr(module, f"{prefix}attention_scaling")
            rotary = ops.Rotary(getattr(module, f"{prefix}inv_freq"), scale)
            self._rotaries[prefix] = self._long_rope(rotary) if rule == "longrope" else rotary
        return self._rotaries[prefix]

    def _long_rope(self, rotary: ops.Rotary) -> ops.Rotary:
        """The module's `inv_freq` holds whichever of the two sets it has used last."""
        if not self.recomputes_long_keys:
            raise Unsupported("its `generate` keeps the earlier keys past LongRoPE's limit")
        module = self.body.rotary_emb
        self._rope_limit = limit = module.config.rope_parameters["original_max_position_embeddings"]
        long, _ = ROPE_INIT_FUNCTIONS["longrope"](module.config, "cpu", seq_len=limit + 1)
        short = module.original_inv_freq
        return rotary._replace(inv_freq=short, long_inv_freq=long.to(short))

    def route(self, x: View, router: Part) -> View:
        forward = installed_on(router.module)
        known = forward.router() if isinstance(forward, RouterForward) else None
        if known is None:
            raise Unsupported(f"{router} chooses experts by a rule that `route` does not have")
        logits = self.project(x, router, known.multiplies_in_fp32)
        return self.emit(ops.Route(logits, known.rule, router.get(SELECTION_BIAS)))

    def route_by_sigmoid(
        self, x: View, router: Part, bias: Tensor | None, renormalize: bool, scale: float = 1.0
    ) -> View:
        """For a router that is given its selection bias, and so cannot be tried on its own."""
        logits = self.project(x, router)
        rule = checked_rule(logits.width, router.top_k, "sigmoid", 1, 1, "max", renormalize, scale)
        return self.emit(ops.Route(logits, rule, bias))

    def convolve(self, inputs: list[View], conv: Part, with_silu: bool = False) -> View:
        self._last_part, (columns, _, taps) = conv, conv.weight.shape
        history = ops.RecurrentState((taps - 1, columns))
        return self.emit(ops.Conv(inputs, history, conv.weight, conv.get("bias"), with_silu))

    def experts(
        self, x: View, routing: View, experts: Part, gate: ops.ClampedGate | None = None
    ) -> View:
        self._last_part, module = experts, experts.module
        if not is_patched_experts(module) or not module.has_gate:
            raise Unsupported(f"{experts} is not a stack of gated MLPs")
        stacks = stacked_weights(module)
        up_site, down_site = (self._site(experts, name) for name in weight_names(module))
        gate_up = ops.Linear(stacks.up, stacks.up_bias, up_site)
        down = ops.Linear(stacks.down, stacks.down_bias, down_site)
        activation = gate or _recognise_activation(experts.act_fn)
        return self.emit(ops.Experts(x, routing, gate_up, down, activation))

    def _site(self, part: Part, parameter: str) -> int:
        if (part.module, parameter) not in self._sites:
            raise Unsupported(f"{part} is not a linear layer")
        return self._sites[part.module, parameter]


def _recognise_activation(part: object) -> Activation:
    """transformers has several classes for each function, so they are known by their values."""
    x = torch.linspace(-4, 4, 9, dtype=torch.float64, device="cpu")
    if part is F.silu:
        return "silu"
    if isinstance(part, Part) and not part.module.state_dict():
        for name in ops.GATE_ACTIVATIONS:
            if torch.allclose(part.module.forward(x.clone()), activate(x, name)):
                return name
    raise Unsupported(f"{part} is neither SiLU nor GELU with tanh")
