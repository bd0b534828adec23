"""`Hypernetwork`: the network, with the encoder that it reads and the model that it adapts."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.adapters.adapter import Adapter, adapter_from_factors
from ctx2lora.adapters.text_files import TEMPLATE_FILE, TextFiles, shared_blob
from ctx2lora.checkpoints.generation_config import context_window
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer, stored_tokenizer
from ctx2lora.documents.chunking import (
    Template,
    document_template,
    question_template,
    split_into_chunks,
)
from ctx2lora.documents.hypernet import checkpoints, sakana_checkpoints
from ctx2lora.documents.hypernet.network import Factors, Network, select
from ctx2lora.documents.hypernet.nf4_encoder import in_nf4
from ctx2lora.documents.stacks import Stack
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.tables import checked_text
from ctx2lora.model.patch.registry import patch, without_adapters
from ctx2lora.model.sites import weight_shape
from ctx2lora.wrapper import MultiLoraModel

# Short chunks are encoded together up to this many tokens, which is enough to be compute-bound.
TOKENS_AT_ONCE = 1024

Model = nn.Module | str | os.PathLike[str]
Warn = Callable[[str], object]
_warn: Warn = partial(warnings.warn, stacklevel=4)


class Hypernetwork:
    """Turns documents into adapters. Made by `load`. Any thread may use it."""

    def __init__(self, network: Network, base_model: Any, encoder: Any, tokenizer: Any) -> None:
        self.base_model = base_model
        self.network, self.architecture = network.to(encoder.device), network.shape
        self._encoder, self._given_tokenizer = Stack(encoder).with_soft_capping(), tokenizer
        self._encoder_tokenizer = tokenizer if encoder is base_model else None
        base = Stack(base_model)
        self.paths = {
            name: [base.module_path(layer, name) for layer in self.architecture.layers]
            for name in self.architecture.modules
        }
        self.notes = [self.architecture.note] if self.architecture.note else []
        self._check_models()

    @classmethod
    def load(
        cls,
        checkpoint: str | os.PathLike[str],
        base_model: Model | None = None,
        *,
        tokenizer: Any = None,
        quantize_encoder: bool | None = None,
    ) -> "Hypernetwork":
        """Read our format or Sakana's, from a file, a folder or the hub.

        The encoder shares the weights of `base_model`: a loaded model, or a name, by default the
        checkpoint's. `tokenizer` defaults to the one stored with that model. With
        `quantize_encoder`, by default if it was trained so, the encoder has an NF4 copy of them.
        """
        return load_hypernetwork(
            checkpoint, base_model, tokenizer=tokenizer, quantize_encoder=quantize_encoder
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        checkpoints.write_checkpoint(self.network, Path(folder))

    def adapter(self, text: str, *, chunk_tokens: int | None = None) -> Adapter:
        """A long document is cut into chunks, each of which adds to the adapter's rank."""
        return next(self._adapters([self._checked_chunks(text, chunk_tokens)]))

    def adapters(
        self, texts: Iterable[str], *, chunk_tokens: int | None = None
    ) -> Iterator[Adapter]:
        """An adapter for each text. Short ones are encoded together."""
        if isinstance(texts, str):
            raise Ctx2LoraError("adapters takes several texts; for one, use adapter")
        return self._adapters(self._checked_chunks(text, chunk_tokens) for text in texts)

    def adapter_from_chunks(self, chunks: Sequence[Tensor]) -> Adapter:
        """From chunks that are tokenised, template included, as 1-D tensors."""
        if not isinstance(chunks, Iterable):
            raise Ctx2LoraError(f"expected a list of chunks, not {type(chunks).__name__}")
        chunks = list(chunks)
        vocabulary = self._encoder.model.get_input_embeddings().num_embeddings
        for ids in chunks:
            is_vector = torch.is_tensor(ids) and ids.dim() == 1 and len(ids) > 0
            if not is_vector or ids.is_floating_point():
                raise Ctx2LoraError("each chunk must be a 1-D tensor of token ids, and not empty")
            if not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
                raise Ctx2LoraError(f"token ids must be between 0 and {vocabulary - 1}")
        self._check_size([len(ids) for ids in chunks])
        return next(self._adapters([[ids.long().cpu() for ids in chunks]]))

    def adapter_with_notes(self, text: str) -> tuple[Adapter, list[str]]:
        """Returns the warnings as text, because a thread cannot catch only its own."""
        notes: list[str] = []
        adapter = next(self._adapters([self._checked_chunks(text, None, notes.append)]))
        return adapter, notes + self.notes

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the encoder, which may be another model than the base."""
        if self._encoder_tokenizer is not None:
            return self._encoder_tokenizer
        return load_tokenizer(self._encoder.model)

    @cached_property
    def _template(self) -> Template:
        return document_template(self.tokenizer)

    @cached_property
    def _text_files(self) -> TextFiles:
        """The chat template with which the engine asks an adapter as it was asked in training."""
        if not self.architecture.asks_with_system_turn:
            return {}
        tokenizer = self._given_tokenizer
        tokenizer = stored_tokenizer(self.base_model) if tokenizer is None else tokenizer
        template = None if tokenizer is None else question_template(tokenizer)
        return {} if template is None else {TEMPLATE_FILE: shared_blob(template.encode())}

    @property
    def _window(self) -> int | None:
        return context_window(self._encoder.model.config)

    def chunks(self, text: str, chunk_tokens: int | None = None) -> list[Tensor]:
        """The token ids of each chunk. It raises for a document that cannot become an adapter."""
        template = self._template
        if chunk_tokens is None:
            chunk_tokens = self.architecture.chunk_tokens
            if self._window is not None:
                room = self._window - len(template.prefix) - len(template.suffix)
                chunk_tokens = min(chunk_tokens, room)
        limit = require_whole("chunk_tokens", chunk_tokens)
        chunks = split_into_chunks(
            checked_text(text, "the document"), self.tokenizer, template, limit
        )
        if len(chunks) > (most := self.architecture.max_chunks):
            raise Ctx2LoraError(
                f"the document needs {len(chunks)} chunks of {limit} tokens, but an adapter's rank "
                f"has room for {most}: the limit is {most * limit:,} tokens"
            )
        return [torch.tensor(ids, device="cpu") for ids in chunks]

    def _checked_chunks(
        self, text: str, chunk_tokens: int | None, warn: Warn = _warn
    ) -> list[Tensor]:
        chunks = self.chunks(text, chunk_tokens)
        self._check_size([len(ids) for ids in chunks], warn)
        return chunks

    def _check_size(self, lengths: Sequence[int], warn: Warn = _warn) -> None:
        shape = self.architecture
        if not 1 <= len(lengths) <= shape.max_chunks:
            raise Ctx2LoraError(
                f"an adapter takes 1 to {shape.max_chunks} chunks, not {len(lengths)}"
            )
        if self._window is not None and max(lengths) > self._window:
            raise Ctx2LoraError(
                f"a chunk has {max(lengths)} tokens; the model takes {self._window}"
            )
        if len(lengths) > shape.trained_chunks:
            warn(
                f"the document has {len(lengths)} chunks, but the hypernetwork is known to be "
                f"trained on at most {shape.trained_chunks}, so it may recall less"
            )

    @torch.no_grad()
    def encode(self, chunks: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The states, [chunks, tokens, width], and which tokens are not padding."""
        shape, (ids, is_token) = self.architecture, pad_chunks(chunks, self._encoder.model.device)
        wanted = shape.encoder_states or [shape.encoder_depth]
        # The padding is on the right, where a causal model's tokens do not see it.
        with without_adapters(self._encoder.model):
            states = self._encoder.states(shape.encoder_depth, wanted, input_ids=ids)
        return states, is_token

    def _adapters(self, documents: Iterable[list[Tensor]]) -> Iterator[Adapter]:
        parts: list[Factors] = []
        chunks = ((ids, n == len(each)) for each in documents for n, ids in enumerate(each, 1))
        for group in _groups(chunks):
            with torch.no_grad():
                factors = self.network.read(*self.encode([ids for ids, _ in group]))
            for index, (_, is_last) in enumerate(group):
                parts.append(select(factors, slice(index, index + 1)))
                if is_last:
                    yield self._as_adapter(self.network.join(parts))
                    parts = []

    def _as_adapter(self, factors: Factors) -> Adapter:
        by_path = {}
        for name, (a, b) in factors.items():
            if not (a.sum() + b.sum()).isfinite():
                raise Ctx2LoraError("the encoder's states are not finite; use bfloat16 or float32")
            for layer, path in enumerate(self.paths[name]):
                by_path[path] = a[layer].detach().cpu(), b[layer].detach().cpu().T
        rank, base_model = a.shape[1], self.base_model.name_or_path or self.architecture.base_model
        fields = {"task_type": "CAUSAL_LM", "r": rank, "lora_alpha": self.architecture.alpha * rank}
        return adapter_from_factors(by_path, base_model, fields, self._text_files)

    def _check_models(self) -> None:
        shape, config = self.architecture, self._encoder.model.config.get_text_config()
        needs = f"; it needs {shape.base_model!r}"
        for name, paths in self.paths.items():
            for path in paths:
                if weight_shape(self.base_model.get_submodule(path)) != shape.modules[name][::-1]:
                    raise Ctx2LoraError(f"the base model's {path} has another size{needs}")
        depth = len(self._encoder.blocks)
        if config.hidden_size != shape.encoder_width or not 0 <= shape.encoder_depth <= depth:
            raise Ctx2LoraError(f"the encoder has another width or depth{needs}")


def load_hypernetwork(
    checkpoint: str | os.PathLike[str],
    base_model: Model | None,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | str = "auto",
    device: torch.device | None = None,
    quantize_encoder: bool | None = None,
    **options: Any,
) -> Hypernetwork:
    """`dtype`, `device` and `load_model`'s options are for a model that is given by name."""
    with prefixed(f"cannot load the hypernetwork {checkpoint}"):
        first, weights = checkpoints.find_checkpoint(checkpoint)
        if weights is None:
            entries, tensors = sakana_checkpoints.read_checkpoint(first)
            base_name, encoder_name = sakana_checkpoints.model_names(entries)
        else:
            shape = checkpoints.read_architecture(first)
            base_name, encoder_name = shape.base_model, shape.encoder_model
        try:
            base = loaded(base_name if base_model is None else base_model, dtype, device, **options)
        except Ctx2LoraError as error:
            if base_model is not None:
                raise
            advice = "if it has moved, name it with --model, or in Python as base_model"
            raise Ctx2LoraError(f"{error}; {advice}") from error
        encoder = base if encoder_name is None else loaded(encoder_name, dtype, base.device)
        if weights is None:
            depth = len(Stack(encoder).blocks)
            shape, tensors = sakana_checkpoints.convert(entries, tensors, depth)
        network = checkpoints.read_network(shape, weights or tensors)
        hypernetwork = Hypernetwork(network.requires_grad_(False), base, encoder, tokenizer)
    if shape.encoder_was_quantized if quantize_encoder is None else quantize_encoder:
        hypernetwork._encoder = in_nf4(hypernetwork._encoder, shape.encoder_depth)
    return hypernetwork


def loaded(
    model: Model, dtype: torch.dtype | str, device: torch.device | None, **options: Any
) -> Any:
    """The transformers model behind `model`. If that is a name, it is loaded and patched."""
    if isinstance(model, MultiLoraModel):
        return model.model
    if isinstance(model, nn.Module):
        if hasattr(model, "peft_config") or not hasattr(model, "get_decoder"):
            raise Ctx2LoraError("base_model must be a transformers model without PEFT adapters")
        return model
    made = load_model(model, dtype=dtype, **options).to(device)
    patch(made)
    return made


def pad_chunks(chunks: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """The chunks as one batch, padded on the right, and a mask of what is not padding."""
    batch = pad_sequence(list(chunks), batch_first=True).to(device)
    lengths = torch.tensor([len(chunk) for chunk in chunks], device=device)
    return batch, torch.arange(batch.shape[1], device=device) < lengths[:, None]


def _groups(chunks: Iterable[tuple[Tensor, bool]]) -> Iterator[list[tuple[Tensor, bool]]]:
    """Groups consecutive chunks into padded batches of at most TOKENS_AT_ONCE."""
    group: list[tuple[Tensor, bool]] = []
    for chunk in chunks:
        longest = max(len(ids) for ids, _ in [*group, chunk])
        if group and (len(group) + 1) * longest > TOKENS_AT_ONCE:
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group
