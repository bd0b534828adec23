"""LoRA with an adapter for each row, on our pool or on an engine's stacks."""

from ctx2lora_kernels.lora.arena import Arena, Block
from ctx2lora_kernels.lora.backward import HOLD, is_in_backward_pass, is_last_backward_pass
from ctx2lora_kernels.lora.batched import (
    adapt_with_gradients,
    add_op,
    project,
    project_with_gradients,
)
from ctx2lora_kernels.lora.entries import (
    MAX_RANK,
    OFFSET_FIELDS,
    Entry,
    LoraWeights,
    aligned,
    empty_table,
    packed_size,
    read_entry,
    write_entries,
)
from ctx2lora_kernels.lora.row_table import LoraArgs, sort_rows
from ctx2lora_kernels.lora.slot_table import ANY_RANK, SlotArgs, SlotTable, pair_args
from ctx2lora_kernels.lora.stacked import expand_op, fused_op, shrink_op
from ctx2lora_kernels.lora.trainable import Trainable, trainable_site
