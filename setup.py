"""Builds the native library. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# PyTorch's stable ABI as of 2.10, so that one build serves every later release.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


setup(
    ext_modules=[
        CppExtension(
            "ctx2lora_kernels._cpu",
            sources=files("*.cpp", "cpu/*.cpp"),
            depends=files("*.h", "cpu/*.h", "cpu/*.inc"),
            extra_compile_args=[
                "-O3",
                "-g0",
                "-ffp-contract=fast",
                "-fvisibility=hidden",
                STABLE_ABI,
            ],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
