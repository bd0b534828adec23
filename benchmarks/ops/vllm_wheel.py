"""Imports vLLM's kernels from its unpacked wheel, without the rest of vLLM or what that needs.

The kernels, their tuned tiles and their launchers are vLLM's own files. Stand-ins take the place of
what those import besides. This follows vLLM 0.35.
"""

import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

MOE = "model_executor.layers.fused_moe"
_PACKAGES = ["", "utils", "lora", "lora.ops", "lora.ops.triton_ops"]
_PACKAGES += ["model_executor", "model_executor.layers", MOE]
_UNUSED = ["logger", "scalar_type", "utils.flashinfer", "triton_utils.allocation"]
_UNUSED += ["model_executor.determinism", "model_executor.determinism.batch_invariant_configs"]


def mount(wheel: Path) -> None:
    """After this, the kernels' modules import under their usual names."""
    if not (wheel / "vllm" / "envs.py").is_file():
        raise FileNotFoundError(f"{wheel} is not an unpacked wheel of vLLM")
    modules: dict[str, Any] = {}
    for name in _PACKAGES:  # empty, so that their __init__.py does not run
        modules[name] = ModuleType(f"vllm.{name}".rstrip("."))
        modules[name].__path__ = [str(wheel.joinpath("vllm", *name.split(".")))]
    modules[MOE].get_config = lambda: None
    modules |= {name: MagicMock() for name in _UNUSED} | _stand_ins()
    for name, module in modules.items():
        sys.modules[f"vllm.{name}".rstrip(".")] = module
        if name:
            parent, _, attribute = name.rpartition(".")
            setattr(modules[parent], attribute, module)


def load_libraries(wheel: Path) -> None:
    """The experts' sort, activation and sum are CUDA ops."""
    for name in ("_C", "_moe_C"):
        torch.ops.load_library(str(wheel / "vllm" / f"{name}_stable_libtorch.abi3.so"))


def _stand_ins() -> dict[str, Any]:
    import triton

    has_card = torch.cuda.is_available()
    major, minor = torch.cuda.get_device_capability() if has_card else (0, 0)
    name, capability = torch.cuda.get_device_name() if has_card else "none", 10 * major + minor
    platform = SimpleNamespace(
        is_cuda=lambda: has_card,
        has_device_capability=lambda least: capability >= least,
        is_device_capability=lambda exact: capability == exact,
        is_device_capability_family=lambda family: major == family // 10,
        get_device_name=lambda: name,
        import_kernels=lambda: None,
        **dict.fromkeys(("is_rocm", "is_xpu", "is_cpu", "is_integrated_gpu"), lambda *_: False),
    )
    gated = SimpleNamespace(adjust_N_for_activation=lambda width, _: width // 2)
    return {
        "platforms": SimpleNamespace(current_platform=platform),
        "triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "utils.platform_utils": SimpleNamespace(
            get_device_name_as_file_name=lambda: re.sub(r"[\s/]+", "_", name)
        ),
        "utils.torch_utils": SimpleNamespace(
            direct_register_custom_op=lambda **_: None, async_tensor_h2d=torch.tensor
        ),
        f"{MOE}.modular_kernel": MagicMock(FusedMoEExpertsModular=gated),
        f"{MOE}.config": MagicMock(_get_config_dtype_str=lambda **_: None),
        f"{MOE}.utils": MagicMock(
            moe_kernel_quantize_input=lambda A, **_: (A, None),
            resolve_moe_use_td=lambda: False,
            enable_swap_ab=lambda m, n: capability == 90 and m < 64 <= n,
        ),
    }
