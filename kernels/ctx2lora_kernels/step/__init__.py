"""One step of a whole decoder."""

from ctx2lora_kernels.step.batch import (
    Cache,
    Chunk,
    FixedPool,
    Step,
    StepShape,
    blocks_for,
    new_cache,
    pack_step,
)
from ctx2lora_kernels.step.cpu import CpuProgram
from ctx2lora_kernels.step.program import (
    Activation,
    Attention,
    Conv,
    GatedDelta,
    Op,
    PagedState,
    Program,
    Project,
    RecurrentState,
    Rope,
    Route,
    Store,
    Unsupported,
    View,
)
from ctx2lora_kernels.step.reference import activate, reference_step
