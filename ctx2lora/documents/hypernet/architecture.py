"""Everything about a hypernetwork but its weights."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.lora import MAX_RANK


@dataclass(frozen=True)
class Architecture:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    base_model: str
    layers: tuple[int, ...]  # those that are adapted
    modules: dict[str, tuple[PositiveInt, PositiveInt]]  # inputs and outputs, in the head's order
    rank: PositiveInt  # for each chunk
    alpha: float  # the scale of the update; it is not divided by the rank

    encoder_model: str | None  # None for the base model
    encoder_depth: int  # the blocks that run
    # For each adapted layer, the block whose input it is made from; `encoder_depth` stands for the
    # normed output. None if that output serves all layers.
    encoder_states: tuple[int, ...] | None
    encoder_width: PositiveInt
    encoder_was_quantized: bool

    width: PositiveInt
    projection_width: PositiveInt
    latents: PositiveInt
    encoder_blocks: tuple[bool, ...]  # whether each attends to the context, or to the latents
    decoder_blocks: tuple[bool, ...]
    heads: PositiveInt
    key_value_heads: PositiveInt
    head_size: PositiveInt
    pre_head_layers: int
    use_bias: bool  # a further adapter of `rank` that is the same for all documents

    chunk_tokens: PositiveInt
    trained_chunks: PositiveInt

    # hypernetwork.json holds these only if they are set.
    asks_with_system_turn: bool = False  # whether a question gets an empty system turn too
    note: str = ""  # a text that the commands show to whoever uses it

    def __post_init__(self) -> None:
        states = self.encoder_states
        if not self.layers or not self.modules or min(self.layers) < 0:
            raise ValueError("it adapts nothing")
        if states is not None and (
            len(states) != len(self.layers)
            or not 0 <= min(states) <= max(states) <= self.encoder_depth
        ):
            raise ValueError("the encoder does not give one state for each layer")
        if self.max_chunks < 1:
            raise ValueError(f"rank {self.rank} is too high")
        if self.heads % self.key_value_heads:
            raise ValueError("the heads do not divide among the key-value heads")

    @classmethod
    def checked(cls, fields: Any) -> "Architecture":
        try:
            return TypeAdapter(cls).validate_python(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise Ctx2LoraError(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from error

    @property
    def max_chunks(self) -> int:
        """Each adds to the adapter's rank, which the kernels limit."""
        return MAX_RANK // self.rank - self.use_bias
