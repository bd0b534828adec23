import os

import pytest
import torch

# vLLM's makers publish no wheel for CPUs on PyPI, but the Python of their CUDA wheel runs on one.
if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


@pytest.fixture(scope="session")
def plugins():
    """Starts every part in this process, through vLLM's own loader."""
    from vllm.plugins import load_general_plugins

    os.environ["CTX2LORA_PLUGINS"] = "lora,experts,placement"
    load_general_plugins()
    torch.manual_seed(0)
