"""The settings of a training run. The defaults are the authors'."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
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
        """A state for every layer would take as many times the disk."""
        return self.exit_layer is not None
