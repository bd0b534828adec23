"""What all ops share: dispatch, back ends, tuning, and the sort into segments."""

from ctx2lora_kernels.core.backends import (
    HAS_TRITON,
    KERNEL_DTYPES,
    Backend,
    choose_backend,
    describe_backend,
    device_name,
    needs_grad,
)
from ctx2lora_kernels.core.checksum import checksums
from ctx2lora_kernels.core.dispatch import choose_kernel
from ctx2lora_kernels.core.native import CPU_ISA, cuda_problem
from ctx2lora_kernels.core.sorting import Segments, local_ids
from ctx2lora_kernels.core.toolchain import toolchain_problem
from ctx2lora_kernels.core.transfers import Download, staged, uploaded
from ctx2lora_kernels.core.tuning import (
    BATCH_SIZE,
    BATCH_TOKENS,
    BLOCK_SIZE,
)
from ctx2lora_kernels.core.tuning_table import (
    WORKLOAD,
    Key,
    current_card,
    table_for,
    trying,
)
