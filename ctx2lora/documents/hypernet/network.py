"""The hypernetwork's layers, from the encoder's states to LoRA factors.

Attribute names here are the tensors' names in stored files, and a stored training run keeps its
optimiser state by the parameters' order. Neither may change.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx2lora.documents.hypernet.architecture import Architecture

# By module: A as [..., layers, rank, in], and B, transposed, as [..., layers, rank, out].
Factors = dict[str, tuple[Tensor, Tensor]]


def _norm(width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, eps=1e-6)


class Glu(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(inputs, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return out


class ResamplerBlock(nn.Module):
    def __init__(self, shape: Architecture, reads_context: bool) -> None:
        super().__init__()
        width, self._head_size = shape.width, shape.head_size
        self.latent_norm, self.attended_norm = _norm(width), _norm(width)
        self.context_norm = _norm(width) if reads_context else None
        self.q = nn.Linear(width, shape.heads * shape.head_size, bias=False)
        self.k, self.v = (
            nn.Linear(width, shape.key_value_heads * shape.head_size, bias=False) for _ in range(2)
        )
        self.o = nn.Linear(shape.heads * shape.head_size, width, bias=False)
        self.mlp_norm, self.mlp_output_norm = _norm(width), _norm(width)
        self.mlp = Glu(width, 4 * width, width)

    def forward(self, latents: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
        x = self.latent_norm(latents)
        source, mask = (
            (x, None) if self.context_norm is None else (self.context_norm(context), mask)
        )
        q, k, v = (
            each.unflatten(-1, (-1, self._head_size)).transpose(1, 2)
            for each in (self.q(x), self.k(source), self.v(source))
        )
        attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        latents = latents + self.attended_norm(self.o(attended.transpose(1, 2).flatten(2)))
        out: Tensor = latents + self.mlp_output_norm(self.mlp(self.mlp_norm(latents)))
        return out


class Resampler(nn.Module):
    def __init__(self, shape: Architecture, latents: int, blocks: Sequence[bool]) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(latents, shape.width))
        self.blocks = nn.ModuleList(
            ResamplerBlock(shape, reads_context) for reads_context in blocks
        )
        self.norm = _norm(shape.width)

    def forward(self, context: Tensor, mask: Tensor | None = None) -> Tensor:
        latents = self.latents.expand(len(context), -1, -1)
        for block in self.blocks:
            latents = block(latents, context, mask)
        out: Tensor = self.norm(latents)
        return out


class PreHead(nn.Module):
    """An MLP with weights of its own for each adapted layer."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.up_bias = self._affine(layers, width, 4 * width)
        self.down, self.down_bias = self._affine(layers, 4 * width, width)

    @staticmethod
    def _affine(layers: int, inputs: int, outputs: int) -> tuple[nn.Parameter, nn.Parameter]:
        weight = torch.empty(layers, inputs, outputs).uniform_(-1, 1) * (3 / inputs) ** 0.5
        bias = torch.empty(layers, 1, outputs).uniform_(-1, 1) * inputs**-0.5
        return nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, e: Tensor) -> Tensor:
        """`e` is [layers, vectors, width]."""
        hidden = F.silu(self.norm(e) @ self.up + self.up_bias)
        out: Tensor = e + self.output_norm(hidden @ self.down + self.down_bias)
        return out


class Head(nn.Module):
    """Gives one target module's factors."""

    def __init__(self, shape: Architecture, inputs: int, outputs: int, scale_b: float) -> None:
        super().__init__()
        layers, rank, self._sizes = len(shape.layers), shape.rank, [inputs, outputs]
        deviation = 0.5 * (shape.width + (inputs + outputs) * rank) ** -0.5
        self.weight = nn.Parameter(torch.randn(layers, shape.width, inputs + outputs) * deviation)
        self.scale_a = nn.Parameter(torch.ones(layers, rank, 1))
        self.scale_b = nn.Parameter(torch.full((layers, rank, 1), float(scale_b)))
        if shape.use_bias:
            self.bias_a = nn.Parameter(
                torch.randn(layers, rank, inputs) * 0.2 / (inputs * rank) ** 0.5
            )
            self.bias_b = nn.Parameter(torch.zeros(layers, rank, outputs))

    def forward(self, e: Tensor) -> tuple[Tensor, Tensor]:
        """A and transposed B, from `e` of [layers, chunks, rank, width]."""
        rows = (e.flatten(1, 2) @ self.weight).unflatten(1, e.shape[1:3]).transpose(0, 1)
        a, b = rows.split(self._sizes, dim=-1)
        return a * self.scale_a, b * self.scale_b


class Network(nn.Module):
    def __init__(self, shape: Architecture, scale_b: float = 0.0) -> None:
        """With `scale_b` at zero the first update is zero, and so are most first gradients."""
        super().__init__()
        self.shape = shape
        layers = len(shape.layers)
        self.projection = Glu(shape.encoder_width, shape.projection_width, shape.width)
        self.encoder = Resampler(shape, shape.latents, shape.encoder_blocks)
        vectors = len(shape.modules) * shape.rank * (layers if shape.encoder_states is None else 1)
        self.decoder = Resampler(shape, vectors, shape.decoder_blocks)
        self.pre_head = nn.ModuleList(
            PreHead(layers, shape.width) for _ in range(shape.pre_head_layers)
        )
        self.heads = nn.ModuleList(Head(shape, *sizes, scale_b) for sizes in shape.modules.values())

    def forward(
        self, states: Sequence[Tensor], is_token: Tensor, counts: Sequence[int]
    ) -> list[Factors]:
        """Each document's factors, when `counts` of the chunks belong to each."""
        by_chunk, documents, start = self.read(states, is_token), [], 0
        for count in counts:
            documents.append(self.join([select(by_chunk, slice(start, start := start + count))]))
        return documents

    def read(self, states: Sequence[Tensor], is_token: Tensor) -> Factors:
        """Each chunk's factors, from states of [chunks, tokens, width]."""
        shape, chunks, mask = self.shape, len(is_token), is_token[:, None, None]
        # We take one state at a time to save memory, since the projection is several times as wide.
        like = self.encoder.latents
        summaries = [self.decoder(self.encoder(self.projection(z.to(like)), mask)) for z in states]
        e = torch.cat(summaries, 1).view(chunks, len(shape.layers), -1).transpose(0, 1)
        e = e.reshape(len(shape.layers), -1, shape.width)
        for layer in self.pre_head:
            e = layer(e)
        e = e / e.norm(dim=-1, keepdim=True)
        by_module = e.unflatten(1, (chunks, len(shape.modules), shape.rank)).unbind(2)
        return {
            name: head(vectors)
            for name, head, vectors in zip(shape.modules, self.heads, by_module, strict=True)
        }

    def join(self, parts: Sequence[Factors]) -> Factors:
        """One document's factors: the rows of all its chunks, and then the bias's."""
        joined = {}
        for name, head in zip(self.shape.modules, self.heads, strict=True):
            a, b = ([chunk for part in parts for chunk in part[name][side]] for side in (0, 1))
            if self.shape.use_bias:
                a, b = [*a, head.get_parameter("bias_a")], [*b, head.get_parameter("bias_b")]
            joined[name] = torch.cat(a, 1), torch.cat(b, 1)
        return joined


def select(factors: Factors, chunks: slice) -> Factors:
    return {name: (a[chunks], b[chunks]) for name, (a, b) in factors.items()}
