"""Fitting an adapter's tensors to a model. Either all of them are applied, or it is refused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.gguf_lora import GgufLoraConfig
from ctx2lora.adapters.keys import (
    B_BIAS,
    EMBEDDING_A,
    EMBEDDING_B,
    LORA_PARTS,
    MAGNITUDE,
    TOKENS,
    A,
    B,
    Parts,
)
from ctx2lora.adapters.residents import Extra, Fitted, check_finite
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.model.bind.base_model import mismatch_hint, note_other_model
from ctx2lora.model.bind.expert_factors import (
    PER_EXPERT_PATH,
    PackedFactors,
    Shard,
    find_shard,
    stack_shards,
    unpack_parameters,
)
from ctx2lora.model.bind.folding import folded
from ctx2lora.model.bind.paths import Paths
from ctx2lora.model.bind.replacements import Replacements, check_replaceable
from ctx2lora.model.bind.vocabulary import AdapterVocabulary
from ctx2lora.model.patch.extras import TOKEN_IDS, is_lookup, lora_tensors
from ctx2lora.model.sites import Site, direct_tensors, float_dtype, weight_shape
from ctx2lora_kernels.lora import MAX_RANK, LoraWeights

_NO_SITE = -1


class Binder:
    """Fits one adapter to a model, and checks that its values are finite in the pool's `dtype`.

    A *written* path is a module's path in the adapter's file and config. The model's path for it
    may have another prefix. Without `has_weights`, only the sizes in the result are right.
    """

    def __init__(
        self,
        adapter: Adapter,
        model: Any,
        sites: Sequence[Site],
        dtype: torch.dtype,
        *,
        has_weights: bool = True,
    ) -> None:
        self._config, self._written = adapter.config, adapter.modules
        if isinstance(self._config, GgufLoraConfig):
            self._written = self._config.for_model(self._written, model.config.get_text_config())
        self._model, self._sites, self._dtype = model, sites, dtype
        self._has_weights = has_weights
        self._modules: dict[str, Any] = dict(model.named_modules())
        adapted = [p for p, parts in self._written.items() if A in parts or EMBEDDING_A in parts]
        self._paths = Paths(model, self._modules, adapted)
        self._resolved = {path: self._paths.resolve(_unnested(path)[0]) for path in self._written}
        if all(self._paths.is_unused(self._resolved[path]) for path in adapted):
            raise Ctx2LoraError(f"{adapted[0]}: the model has no such module, nor any of the rest")
        by_path = {self._resolved[path]: parts for path, parts in self._written.items()}
        self._vocabulary = AdapterVocabulary(
            model, by_path, self._config.trained_tokens, has_weights
        )
        self._module_sites: dict[str, dict[str, Site]] = defaultdict(dict)
        for site in sites:
            if site.path in self._vocabulary.tables:
                site = replace(site, shape=self._vocabulary.resized_shape(site.path, site.shape))
            self._module_sites[site.path][site.parameter] = site
        self._bound: dict[Site, LoraWeights] = {}
        self._magnitudes: dict[Site, Tensor] = {}
        self._replacements = Replacements(self._config, self._modules, self._vocabulary)
        self._seen: set[str] = set()
        self._base_tensors: set[str] = set()  # the model's tensors that the result depends on
        self._shards: dict[Site, dict[Shard, LoraWeights]] = defaultdict(dict)
        self._stacked: dict[Site, PackedFactors] = {}
        self._per_expert_forms: set[tuple[str, str, int]] = set()
        self._hint = mismatch_hint(self._config, model)

    @torch.no_grad()
    def bind(self) -> Fitted:
        for written, parts in self._written.items():
            with prefixed(written):
                self._add(written, parts)
        fitted = self._finish()
        note_other_model(self._config, self._model)
        return fitted

    def _add(self, written: str, parts: Parts) -> None:
        path, (written, depth) = self._resolved[written], _unnested(written)
        if self._paths.is_unused(path):
            return
        if path not in self._modules:
            self._add_shard(written, path, parts)
            return
        self._seen.add(path)
        for part, tensor in parts.items():
            if part not in LORA_PARTS:
                self._replacements.add(written, path, part, tensor)
        if lora := {part: tensor for part, tensor in parts.items() if part in LORA_PARTS}:
            self._add_lora(written, path, depth, lora)

    def _finish(self) -> Fitted:
        self._bound |= unpack_parameters(self._config, self._stacked)
        for site, shards in self._shards.items():
            with prefixed(f"{site.path}.{site.parameter}"):
                if site in self._bound:
                    raise Ctx2LoraError("the adapter has factors for it in two forms")
                try:
                    self._bound[site] = stack_shards(site, shards)
                except ValueError as error:
                    raise Ctx2LoraError(f"gate and up together: {error}") from error
        self._check_nothing_is_missing()
        replaced, extras = self._replacements.finish(), {}
        special = [s.path for s in self._bound if s in self._magnitudes or s.index == _NO_SITE]
        for path in dict.fromkeys([*special, *sorted(replaced)]):
            with prefixed(path):
                weight_site = self._module_sites[path].get("weight")
                if tensors := self._settle(path, weight_site, replaced.get(path, {})):
                    device = self._unpooled_site(path).device
                    extras[path] = Extra(device, self._vocabulary.compact(path, tensors))
        weights = [self._bound.get(site) for site in self._sites]
        for path in self._vocabulary.tables:
            self._depend_on(path)
        used = sorted(self._base_tensors | self._replacements.same_as_base)
        return Fitted(weights, extras, self._vocabulary.size, used)

    def _depend_on(self, path: str) -> None:
        """Records that the result was computed from this module's tensors."""
        module = self._modules[path]
        named = (*module.named_parameters(path), *module.named_buffers(path))
        self._base_tensors.update(name for name, _ in named)

    def _add_lora(self, written: str, path: str, depth: int, parts: Parts) -> None:
        module = self._modules[path]
        if isinstance(self._modules[path.rpartition(".")[0]], nn.MultiheadAttention):
            _check_untrained(parts)
            return
        is_target = self._config.targets_parameter
        targeted = [name for name in module._parameters if is_target(f"{written}.{name}")]
        if depth >= max(len(targeted), 1):
            raise Ctx2LoraError("the adapter has more factors for it than its config targets")
        parameter = targeted[-1 - depth] if targeted else "weight"
        if is_lookup(module) and not targeted:
            shape = self._vocabulary.resized_shape(path, module.weight.shape)
            self._module_sites[path].setdefault("weight", self._unpooled_site(path, shape[::-1]))
        if (site := self._module_sites[path].get(parameter)) is None:
            raise Ctx2LoraError(
                f"LoRA on the {parameter} of this {type(module).__name__} is not supported; "
                "merge this adapter into the model"
            )
        if targeted and weight_shape(module):
            # Some models read such a weight and never call its layer, which we could not notice.
            raise Ctx2LoraError(
                "target_parameters on a linear layer is not supported; use target_modules"
            )
        if site in self._bound or site in self._stacked:
            raise Ctx2LoraError("the adapter has factors for it under two names")
        name = f"{written}.{parameter}" if targeted else self._targeted(written, path)
        if len(site.shape) == 2:
            self._bound[site] = self._with_vectors(site, name, parts)
            return
        _check_only(parts, (A, B))
        experts, outputs, inputs = site.shape
        if A in parts and parts[A].shape[-1:] == (outputs,):
            outputs, inputs = inputs, outputs
        packed = self._factors(self._config.rank(name), parts, outputs, inputs, experts)
        self._stacked[site] = PackedFactors(*packed, self._config.scale(name))

    def _with_vectors(self, site: Site, name: str, parts: Parts) -> LoraWeights:
        """The factors of a matrix, with LoRA's bias. DoRA's magnitude is kept for `_folded`."""
        keys = (EMBEDDING_A, EMBEDDING_B) if site.index == _NO_SITE else (A, B)
        fields = {MAGNITUDE: "use_dora", B_BIAS: "lora_bias"}
        vectors = [part for part, field in fields.items() if self._config.fields.get(field)]
        _check_only(parts, (*keys, *vectors))
        outputs, inputs = site.shape
        # A head that is tied to the embedding, and not targeted, has the embedding's rank.
        is_tied = self._config.targets(name) is False and A in parts and parts[A].dim() == 2
        is_tied &= not self._config.targets_parameter(name)
        rank = len(parts[A]) if is_tied else self._config.rank(name)
        factors = self._factors(rank, parts, outputs, inputs, keys=keys)
        scale = self._config.scale(name)
        for part in vectors:
            if part not in parts or parts[part].numel() != outputs:
                raise Ctx2LoraError(f"{fields[part]} calls for a {part} of {outputs} numbers")
            check_finite(part, parts[part], self._dtype if part == B_BIAS else torch.float32)
        if MAGNITUDE in parts:
            self._magnitudes[site] = parts[MAGNITUDE]
        bias = scale * parts[B_BIAS].float().flatten() if B_BIAS in parts else None
        return LoraWeights(*factors, scale, bias=bias)

    def _settle(self, path: str, site: Site | None, replaced: Parts) -> dict[str, Tensor]:
        """Folds what the LoRA op can express into the site's weights, and returns the rest."""
        module = self._modules[path]
        if site is not None and site.index != _NO_SITE and replaced.keys() <= {"bias"}:
            self._bound[site] = self._folded(site, replaced, base_is_replaced=False)
            return {}
        if TOKEN_IDS in replaced and not (is_lookup(module) or isinstance(module, nn.Linear)):
            raise Ctx2LoraError(f"{TOKENS} on a {type(module).__name__} is not supported")
        check_replaceable(module, replaced, self._has_weights)
        base = direct_tensors(module)
        tensors = {n: t.to(base[n].dtype) if n in base else t for n, t in replaced.items()}
        for adapted in (each for each in self._module_sites[path].values() if each in self._bound):
            is_matrix = weight_shape(module) or is_lookup(module)
            is_resized = bool(weight_shape(module)) and path not in self._vocabulary.tables
            is_resized &= "weight" in replaced and len(replaced["weight"]) != adapted.shape[-2]
            is_dora_on_tokens = TOKEN_IDS in replaced and adapted in self._magnitudes
            if not is_matrix or is_resized or is_dora_on_tokens:
                raise Ctx2LoraError("its tensors cannot be both replaced and adapted")
            weights = self._folded(adapted, replaced, base_is_replaced=True)
            tensors |= lora_tensors(weights, self._dtype)
            del self._bound[adapted]
        return tensors

    def _folded(self, site: Site, replaced: Parts, base_is_replaced: bool) -> LoraWeights:
        outputs, inputs = site.shape
        lora = self._bound.get(site) or LoraWeights(torch.empty(0, inputs), torch.empty(outputs, 0))
        if site not in self._magnitudes and ("bias" not in replaced or base_is_replaced):
            return lora
        if not self._has_weights:
            return replace(lora, gain=torch.ones(outputs), bias=torch.zeros(outputs))
        if site in self._magnitudes:
            self._depend_on(site.path)
        else:
            self._base_tensors.add(f"{site.path}.bias")
        return folded(
            site.module,
            lora,
            self._magnitudes.get(site),
            replaced,
            base_is_replaced=base_is_replaced,
            model_dtype=float_dtype(self._model),
            pool_dtype=self._dtype,
        )

    def _unpooled_site(self, path: str, shape: Sequence[int] = ()) -> Site:
        """A site for a module that the LoRA op does not serve, such as an embedding."""
        return Site(_NO_SITE, path, self._modules[path], "weight", tuple(shape))

    def _check_nothing_is_missing(self) -> None:
        config = self._config
        unbound = [
            s for s in self._sites if self._module_sites[s.path][s.parameter] not in self._bound
        ]
        missing = [
            site.path
            for site in unbound
            if config.targets_parameter(f"{site.path}.{site.parameter}")
            or (len(site.shape) == 2 and config.targets(site.path))
        ]
        for experts, name, count in self._per_expert_forms:
            paths = (f"{experts}.{number}.{name}" for number in range(count))
            missing += [p for p in paths if p not in self._written and config.targets(p)]
        bound = {site.path for site in self._bound}
        lookups = (p for p, module in self._modules.items() if isinstance(module, nn.Embedding))
        missing += [path for path in lookups if path not in bound and config.targets(path)]
        if (path := next(filterfalse(self._paths.may_be_missing, missing), None)) is not None:
            raise Ctx2LoraError(
                f"{path}: the config targets it, but the adapter has no factors for it{self._hint}"
            )
        for path, module in self._modules.items() if config.fields.get("modules_to_save") else ():
            is_missing = module._parameters and path not in self._seen and config.saves(path)
            if is_missing and not self._paths.may_be_missing(path):
                raise Ctx2LoraError(
                    f"{path}: modules_to_save lists it, but its tensors are missing"
                )
        has_tokens = any(TOKENS in parts for parts in self._written.values())
        if config.fields.get("trainable_token_indices") and not has_tokens:
            raise Ctx2LoraError(f"trainable_token_indices is set, but there is no {TOKENS}")

    def _add_shard(self, written: str, path: str, parts: Parts) -> None:
        """Adds the factors of one expert's linear layer, which the model holds in a stack."""
        match = PER_EXPERT_PATH.fullmatch(path)
        if (
            match is None
            or (found := find_shard(match, self._module_sites[match["experts"]])) is None
        ):
            raise Ctx2LoraError(f"the model has no such module{self._hint}")
        site, shard = found
        if shard in self._shards[site] or parts.keys() - {A, B}:
            raise Ctx2LoraError("an expert takes one pair of factors, and no DoRA, bias or copy")
        name = self._targeted(written, path)
        factors = self._factors(self._config.rank(name), parts, len(shard.outputs), site.shape[2])
        self._shards[site][shard] = LoraWeights(*factors, self._config.scale(name))
        experts, _, name = written.rsplit(".", 2)
        self._per_expert_forms.add((experts, name, site.shape[0]))

    def _targeted(self, written: str, path: str) -> str:
        """The name under which the config knows the module."""
        for name in (written, path):
            if self._config.targets(name) is not False:
                return name
        # With this option PEFT adapts the head along with the embedding.
        if self._config.fields.get("ensure_weight_tying") and path in self._modules:
            head = getattr(self._model, "get_output_embeddings", lambda: None)()
            if self._modules[path] is head:
                return written
        raise Ctx2LoraError("the adapter has factors for it, but its config does not target it")

    def _factors(
        self,
        rank: int,
        parts: Parts,
        outputs: int,
        inputs: int,
        experts: int = 1,
        keys: tuple[str, str] = (A, B),
    ) -> tuple[Tensor, Tensor]:
        if rank > MAX_RANK:
            raise Ctx2LoraError(f"rank {rank} is above the limit of {MAX_RANK}")
        factors = []
        shapes = (experts * rank, inputs), (outputs, experts * rank)
        for name, shape in zip(keys, shapes, strict=True):
            if (factor := parts.get(name)) is None:
                raise Ctx2LoraError(f"{name} is missing")
            if factor.dim() > 2 and factor.shape[2:].numel() == 1:  # of a 1x1 convolution
                factor = factor.flatten(1)
            if factor.shape != shape:
                raise Ctx2LoraError(
                    f"{name} is {list(factor.shape)}, but the layer and the config's rank "
                    f"call for {list(shape)}{self._hint}"
                )
            check_finite(name, factor, self._dtype)
            factors.append(factor)
        return factors[0], factors[1]


def _unnested(written: str) -> tuple[str, int]:
    """The path without PEFT's wrappers, and their number.

    PEFT nests one wrapper for each targeted parameter of a module, with the first innermost.
    """
    depth = 0
    while written.endswith(".base_layer"):
        written, depth = written.removesuffix(".base_layer"), depth + 1
    return written, depth


def _check_untrained(parts: Parts) -> None:
    """PEFT adapts MultiheadAttention's `out_proj`, as in SigLIP, but never runs those factors.

    So training leaves one of them at zero, and then they can be left out.
    """
    if all(parts[name].any() for name in (A, B) if name in parts):
        raise Ctx2LoraError(
            "MultiheadAttention uses this layer's weight without calling the layer, so LoRA on it "
            "is not supported; merge the adapter into the model, or remove this layer from it"
        )


def _check_only(parts: Parts, allowed: Sequence[str]) -> None:
    if others := parts.keys() - set(allowed):
        raise Ctx2LoraError(f"neither this kind of layer nor the config calls for a {min(others)}")
