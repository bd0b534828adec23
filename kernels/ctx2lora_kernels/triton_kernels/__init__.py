"""The Triton back end. Imported on first use, since a CPU-only install has no triton."""

from ctx2lora_kernels.toolchain import start_triton

start_triton()
