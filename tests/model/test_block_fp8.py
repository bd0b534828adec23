from math import ceil

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from ctx2lora import Ctx2LoraError, MultiLoraModel

BLOCK = 128


def save_in_fp8(folder, width):
    """Gives the float64 values of the weights that it packed."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    tensors, values = LlamaForCausalLM(config).state_dict(), {}
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        codes = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        scales = torch.rand(ceil(rows / BLOCK), ceil(columns / BLOCK))
        tensors |= {name: codes, f"{name}_scale_inv": scales}
        spread = scales[torch.arange(rows) // BLOCK][:, torch.arange(columns) // BLOCK]
        values[name] = codes.double() * spread
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return values


pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may keep FP8 packed")


@pytest.mark.parametrize("width", [96, 256])
def test_whole_and_single_blocks_load_exactly(tmp_path, width):
    values = save_in_fp8(tmp_path, width)
    loaded = MultiLoraModel.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    for name, value in values.items():
        (found,) = (tensor for key, tensor in loaded.items() if key.endswith(name))
        assert torch.equal(found, value.float())


def test_a_short_last_block_is_refused(tmp_path):
    save_in_fp8(tmp_path, 160)
    with pytest.raises(
        Ctx2LoraError, match=r"_proj.weight has a short last FP8 block \(160 values"
    ):
        MultiLoraModel.from_pretrained(tmp_path)


def test_it_is_refused_from_the_hubs_cache_too(tmp_path):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    save_in_fp8(repository / "snapshots" / commit, 160)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with pytest.raises(Ctx2LoraError, match="short last FP8 block"):
        MultiLoraModel.from_pretrained("owner/model", cache_dir=tmp_path, local_files_only=True)
