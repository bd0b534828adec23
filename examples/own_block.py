"""A hand-written LoRA and MoE block on `ctx2lora_kernels` alone, compiled once for all adapters."""

import torch
from torch import Tensor, nn

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora, experts, route

HIDDEN, WIDTH, EXPERTS = 64, 32, 8
# The weights that adapters can change: site 0 is the linear layer, and 1 and 2 are the experts.
SITES = [(HIDDEN, HIDDEN), (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)]


class Block(nn.Module):
    def __init__(self, pool: LoraPool) -> None:
        super().__init__()
        self.pool, self.router = pool, nn.Linear(HIDDEN, EXPERTS)
        self.weight, self.up, self.down = (nn.Parameter(torch.randn(s) / 8) for s in SITES)

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        """`x` is [rows, tokens, hidden], and `slots` has each row's adapter, or -1 for none."""
        rows = RowTable.from_ids(slots, self.pool)  # a whole model makes this once
        x = x + batched_lora(x, self.weight, self.pool, rows, site=0)
        weights, ids = route(self.router(x), 2, renormalize=True)
        return x + experts(x, ids, weights, self.up, self.down, pool=self.pool, rows=rows, site=1)


def random_adapter(rank: int) -> list[LoraWeights]:
    """For a PEFT folder's linear layers, `ctx2lora.Adapter.load(folder).factors()` gives these."""
    return [
        LoraWeights(torch.randn(*stack, rank, inputs), torch.randn(*stack, outputs, rank), 0.01)
        for *stack, outputs, inputs in SITES
    ]


pool = LoraPool.reserve(num_slots=4, num_sites=len(SITES), nbytes=4 << 20)
pool.store(0, random_adapter(rank=8))
block = torch.compile(Block(pool), fullgraph=True)
x, slots = torch.randn(1, 5, HIDDEN).repeat(3, 1, 1), torch.tensor([-1, 0, 1])

with torch.no_grad():
    before = block(x, slots)
    pool.store(1, random_adapter(rank=32))  # the compiled graph sees it at once
    with torch.compiler.set_stance("fail_on_recompile"):
        after = block(x, slots)

change = (after - before).flatten(1).norm(dim=1)
print("rows that the new adapter changed:", (change > 1e-3).tolist())
