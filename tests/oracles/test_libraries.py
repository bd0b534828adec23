"""Our readers against the formats' own libraries. Run `make test-oracles`."""

import copy
import runpy
from importlib.metadata import distribution

import bitsandbytes as bnb
import compressed_tensors.quantization as ct
import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gguf_files import MODELS, TYPES, save_gguf
from quantised import (
    GPTQ,
    INPUTS,
    SIZES,
    awq,
    check_against_peft,
    edit_config,
    mxfp4,
    packed_names,
    save_quantised,
    write_tensors,
)
from tiny_models import tiny_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ctx2lora import MultiLoraModel, unpatch
from ctx2lora.checkpoints.formats.rounding import to_nf4
from ctx2lora_kernels.testing.cases import relative_error

WIDE = {"hidden_size": 128, "intermediate_size": 256}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def linears(model):
    return {path: module for path, module in model.named_modules() if path.endswith("_proj")}


def assert_reads(folder, expected):
    model = MultiLoraModel.from_pretrained(folder, dtype=torch.float32)
    assert packed_names(model) == {f"{path}.weight" for path in expected}
    for path, values in expected.items():
        ours = model.model.get_parameter(f"{path}.weight")
        torch.testing.assert_close(ours + 0, values, rtol=1e-6, atol=1e-7)


def source_of(package, path):
    """These packages no longer import with today's transformers, but these files run."""
    return runpy.run_path(str(distribution(package).locate_file(path)))


def dequantised(module):
    if isinstance(module, bnb.nn.Linear8bitLt):
        return bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    state = copy.copy(module.weight.quant_state)
    state.dtype = torch.float32
    return bnb.functional.dequantize_4bit(module.weight.data, state)


BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "int8": {"load_in_8bit": True},
}


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_saved_or_wrapped(name, tmp_path):
    (floats := tiny_model("llama", **WIDE)).save_pretrained(tmp_path / "floats")
    config = hf.BitsAndBytesConfig(**BITSANDBYTES[name])
    theirs = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "saved")
    expected = {path: dequantised(module) for path, module in linears(theirs).items()}
    assert_reads(tmp_path / "saved", expected)
    floats.load_state_dict(
        {f"{path}.weight": each for path, each in expected.items()}, strict=False
    )
    wrapped = MultiLoraModel(theirs)
    check_against_peft(wrapped, lambda: copy.deepcopy(floats), tmp_path, False, use_dora=True)


@pytest.mark.parametrize("name", ["nf4", "nested"])
def test_a_bitsandbytes_model_that_has_run(name, tmp_path):
    """On some processors its first call repacks the weights, and rounds their scales to bf16."""
    tiny_model("llama", **WIDE).save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(**BITSANDBYTES[name])
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    expected = {path: dequantised(module) for path, module in linears(theirs).items()}
    before = theirs(**INPUTS).logits
    assert relative_error(MultiLoraModel(theirs)(**INPUTS).logits, before) < 1e-2
    unpatch(theirs)
    assert torch.equal(theirs(**INPUTS).logits, before)
    theirs.save_pretrained(tmp_path / "saved")
    ours = MultiLoraModel.from_pretrained(tmp_path / "saved").model
    for path, values in expected.items():
        assert relative_error(ours.get_parameter(f"{path}.weight") + 0, values) < 1e-2


def test_a_wrapped_bitsandbytes_layer_follows_its_scales(tmp_path):
    tiny_model("llama", **WIDE).save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(**BITSANDBYTES["nf4"])
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    model = MultiLoraModel(theirs)
    layer = theirs.model.layers[0].mlp.up_proj
    layer.weight.quant_state.absmax.div_(2)  # as RWKV does
    torch.testing.assert_close(layer(torch.eye(128)).T, dequantised(layer))
    for uncounted in (layer.weight.quant_state.absmax.data, layer.weight.data):
        uncounted.copy_(uncounted.flip(0))
        model(**INPUTS)
        torch.testing.assert_close(layer(torch.eye(128)).T, dequantised(layer))


@pytest.mark.parametrize("shape", [(64, 64), (576, 1536)])
def test_our_nf4_is_that_of_bitsandbytes(shape):
    torch.manual_seed(0)
    floats = (torch.randn(shape) * torch.rand(shape[0], 1)).bfloat16()
    floats[1] = 0
    codes, state = bnb.functional.quantize_4bit(floats, quant_type="nf4", compress_statistics=True)
    state.dtype = torch.float32
    theirs, ours = bnb.functional.dequantize_4bit(codes, state), to_nf4(floats, torch.float32) + 0
    peaks = [each.view(-1, 64).abs().amax(1, keepdim=True) for each in (ours, theirs, floats)]
    torch.testing.assert_close(ours.view(-1, 64) * peaks[1], theirs.view(-1, 64) * peaks[0])
    # On a CPU it rounds a scale through a coarse table, which may miss the nearest value.
    assert torch.isclose(peaks[0], peaks[1]).float().mean() > 0.99
    assert ((peaks[0] - peaks[2]).abs() <= (peaks[1] - peaks[2]).abs() + 1e-6).all()


COMPRESSED = {
    "W4A16": {},
    "W4A16_ASYM": {},
    "W4A16, group index": {"actorder": "group", "group_size": 32},
    "W8A16": {},
    "W8A16, asymmetric": {"symmetric": False},
    "W8A8": {},
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {},
    "NVFP4A16": {},
}


def calibrate(module):
    w, args = module.weight, module.quantization_scheme.weights
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.copy_(torch.randperm(w.shape[1]) // args.group_size)
    size = w.abs().max() * (0.8 + 0.4 * torch.rand(2, *module.weight_scale.shape))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(-size.max(), size.max()))
    scale, zero = calculate_qparams(-size[0], size[1], args, overall)
    module.weight_scale.copy_(scale.view(module.weight_scale.shape))
    module.weight_zero_point.copy_(zero.view(module.weight_scale.shape))
    return ct.fake_quantize(
        w, module.weight_scale, module.weight_zero_point, args,
        getattr(module, "weight_g_idx", None), overall,
    )  # fmt: skip


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(name, tmp_path):
    model = tiny_model("llama", **WIDE)
    scheme = ct.preset_name_to_scheme(name.partition(",")[0], ["Linear"])
    scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | COMPRESSED[name])
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    expected = {path: calibrate(module) for path, module in linears(model).items()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(tmp_path)
    write_tensors(tmp_path, model.state_dict())
    compressor.update_config(tmp_path)
    assert_reads(tmp_path, expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_autogptq(bits, tmp_path):
    layer_of = source_of("auto-gptq", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    model, expected = tiny_model("llama", **SIZES), {}
    tensors = model.state_dict()
    for path, module in linears(model).items():
        rows, inputs = tensors.pop(f"{path}.weight").shape
        scales = ((1 + torch.rand(rows, inputs // 32)) * 2 / 2**bits).half().float()
        zeros = torch.randint(-2, 3, scales.shape) + 2.0 ** (bits - 1)
        layer = layer_of(bits, 32, inputs, rows, False)
        layer.pack(module, scales, zeros, (torch.randperm(inputs) // 32).int())
        tensors |= {f"{path}.{name}": each for name, each in layer.state_dict().items()}
        expected[path] = layer.float()(torch.eye(inputs)).T
    model.config.save_pretrained(tmp_path)
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config=GPTQ | {"bits": bits, "sym": False, "desc_act": True})
    assert_reads(tmp_path, expected)


def test_autoawq():
    """The other tests hold our reader to these values."""
    dequantize = source_of("autoawq", "awq/utils/packing_utils.py")["dequantize_gemm"]
    tensors, values = awq(48, 96)
    t = {name: each.contiguous() for name, each in tensors.items()}
    assert torch.equal(dequantize(t["qweight"], t["qzeros"], t["scales"].double(), 4, 32).T, values)


def test_transformers_mxfp4():
    tensors, values = mxfp4(3, 64, 20)
    assert torch.equal(
        convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32), values.float()
    )


def test_transformers_block_fp8(tmp_path):
    """Only whole blocks, since it is wrong at a short one."""
    save_quantised(tmp_path, "block fp8", **WIDE)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_reads(tmp_path, {path: module.weight for path, module in linears(theirs).items()})


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_same_model(name, tmp_path):
    pytest.importorskip("llama_cpp", reason="it takes minutes to build; see ctx2lora[llama-cpp]")
    from ctx2lora.bench.models.llama_cpp_process import generate

    ids = torch.arange(200)[None] % 90 + 3
    for kinds, limit in ((["F32"], 3e-3), (TYPES, 0.1)):  # it rounds the cache, and the inputs
        save_gguf(path := tmp_path / f"{len(kinds)}.gguf", name, kinds)
        ours = MultiLoraModel.from_pretrained(path, attn_implementation="eager")(ids).logits[:, -1]
        theirs = generate(str(path), ids.tolist(), 1, False, 1)[1]
        assert relative_error(torch.from_numpy(theirs), ours) < limit
