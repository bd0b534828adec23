"""The settings of the two kinds of training."""

from dataclasses import dataclass
from numbers import Real

from ctx2lora.errors import Ctx2LoraError, require_whole

# The limits for a document that is distilled, which takes hours at that length.
MAX_DOCUMENT_TOKENS, MAX_DOCUMENT_BYTES = 32_768, 1_000_000


@dataclass(frozen=True)
class Distillation:
    rank: int = 16
    questions: int = 112  # for each section, like the steps
    steps: int = 44
    learning_rate: float = 5e-3
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least, most in (
            ("rank", 1, 512),
            ("questions", 1, 10_000),
            ("steps", 1, 1_000_000),
            ("seed", 0, 2**31),
        ):
            if require_whole(name, getattr(self, name), least) > most:
                raise Ctx2LoraError(f"{name} must be at most {most:,}")
        if not isinstance(rate := self.learning_rate, Real) or not 0 < rate <= 1:
            raise Ctx2LoraError(f"learning_rate must be above 0 and at most 1, not {rate!r:.40}")


@dataclass(frozen=True)
class Recipe:
    """The settings for training a hypernetwork. The defaults are those of Doc-to-LoRA."""

    loss: str = "distill"  # or "cross-entropy"
    top_k: int = 16
    max_answer_tokens: int = 256

    modules: tuple[str, ...] = ("down_proj",)
    last_layers: int | None = None  # None for all
    rank: int = 8
    exit_layer: int | None = None  # None gives each layer its own state
    width: int = 512
    projection_width: int | None = None  # None for four times the encoder's
    latents: int = 8
    blocks: int = 9
    heads: int = 16
    head_size: int = 128
    chunk_tokens: int = 512
    scale_b: float = 0.0

    steps: int = 80_000
    batch_size: int = 16  # documents in a step, on all devices together
    micro_batch_size: int | None = None
    learning_rate: float = 4e-5
    warmup: int = 100
    l1: float = 0.1
    seed: int = 0

    @property
    def caches_context(self) -> bool:
        """Whether the encoder's states are kept on disk.

        Only those of one exit layer are, since the states of all layers would take too much room.
        """
        return self.exit_layer is not None
