"""Cases and tolerances, shared by the tests, `doctor` and the benchmarks."""

from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
    relative_error,
)
from ctx2lora_kernels.testing.gradient_cases import GradientProblem
from ctx2lora_kernels.testing.packed_cases import (
    SAMPLE_ROWS,
    SCHEMES,
    random_codes,
    random_packed,
    tiled,
)
from ctx2lora_kernels.testing.random_adapters import RANK, Mix, RandomAdapters
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE, Spans, StepCase, StepProblem
