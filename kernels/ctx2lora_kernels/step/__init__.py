"""One step of a whole decoder."""

from ctx2lora_kernels.step.batch import (
    Cache,
    Chunk,
    FixedPool,
    SequenceInfo,
    Step,
    StepShape,
    block_bytes,
    blocks_for,
    empty_chunk,
    new_cache,
    pack_step,
)
from ctx2lora_kernels.step.cpu import CpuProgram
from ctx2lora_kernels.step.program import (
    Activation,
    Attention,
    ClampedGate,
    Conv,
    GatedDelta,
    Growth,
    Linear,
    Op,
    PagedState,
    Placeholders,
    Program,
    Project,
    RecurrentState,
    Rope,
    Rotary,
    Route,
    Store,
    Unsupported,
    View,
    find_all,
)
from ctx2lora_kernels.step.reference import activate, gate_experts, reference_step
