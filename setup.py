"""Lists the packages and builds the native libraries. Everything else is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import torch
from setuptools import Extension, find_packages, setup

# PyTorch's stable ABI as of 2.10, so that one build serves every later release.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
COMPILER_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", STABLE_ABI]
INCLUDE_DIRS = [str(Path("csrc").resolve())]
# Architectures and the first CUDA that has them. Code for 8.0 also runs on 8.6.
ARCHITECTURES = {"8.0": (11, 0), "8.9": (11, 8), "9.0": (11, 8), "10.0": (12, 8), "12.0": (12, 8)}


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def build_id(library: str) -> list[str]:
    """The linker's flag that marks a library with its sources, so that a stale one is known."""
    digest: bytes = run_path("scripts/source_digest.py")["source_digest"](library)
    return [f"-Wl,--build-id=0x{digest.hex()}"] if sys.platform == "linux" else []


def find_cuda() -> str | None:
    """Sets up the environment for building with nvcc, or says why it cannot be used."""
    if os.environ.get("CTX2LORA_BUILD_CUDA") == "0":
        return "CTX2LORA_BUILD_CUDA is 0"
    if torch.version.cuda is None:
        return "this PyTorch has no CUDA"
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None:
        return "nvcc was not found"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", banner)
    if match is None or match[1] != torch.version.cuda.split(".")[0]:
        return f"nvcc does not match PyTorch's CUDA {torch.version.cuda}; try --no-build-isolation"
    # nvcc may be a wrapper script, so where it lies says nothing. It knows its own home.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True)
    if home is None and (top := re.search(r"^#\$ TOP=(.+)$", plan.stderr, re.MULTILINE)):
        os.environ["CUDA_HOME"] = str(Path(top[1]).resolve())
    version = (int(match[1]), int(match[2]))
    known = [name for name, first in ARCHITECTURES.items() if version >= first]
    os.environ["TORCH_CUDA_ARCH_LIST"] = (
        os.environ.get("TORCH_CUDA_ARCH_LIST") or ";".join(known) + "+PTX"
    )
    return None


without_cuda = find_cuda()

# It reads CUDA_HOME when it is imported.
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension  # noqa: E402

extensions: list[Extension] = [
    CppExtension(
        "ctx2lora_kernels._cpu",
        sources=files("*.cpp", "cpu/**/*.cpp"),
        depends=files("*.h", "cpu/**/*.h", "cpu/**/*.inc"),
        include_dirs=INCLUDE_DIRS,
        extra_compile_args=COMPILER_FLAGS,
        extra_link_args=build_id("_cpu"),
        py_limited_api=True,
    )
]
if os.environ.get("CTX2LORA_BUILD_CPU") == "0":  # `make gpu-check` builds the two apart
    extensions = []
if without_cuda:
    print(f"warning: building without the CUDA kernels: {without_cuda}", file=sys.stderr)
else:
    # PyTorch's helper switches off the conversions of half-precision types, which we use.
    conversions = ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    extensions.append(
        CUDAExtension(
            "ctx2lora_kernels._cuda",
            sources=files("cuda/*.cu"),
            depends=files("*.h", "cuda/*.cuh"),
            include_dirs=INCLUDE_DIRS,
            extra_compile_args={
                "cxx": COMPILER_FLAGS,
                "nvcc": ["-O3", "--threads=0", "-DUSE_CUDA", STABLE_ABI, *conversions],
            },
            extra_link_args=build_id("_cuda"),
            py_limited_api=True,
        )
    )

setup(
    packages=[
        *find_packages(include=["ctx2lora", "ctx2lora.*"]),
        *find_packages("kernels"),
        "ctx2lora.bench",
        *(f"ctx2lora.bench.{name}" for name in find_packages("benchmarks")),
    ],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
