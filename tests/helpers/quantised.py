"""Tiny checkpoints in every format, made from random codes by the formats' formulas.

Each maker gives a layer's tensors, and the float64 matrix that they stand for. `tests/oracles`
holds the makers against the formats' own libraries.
"""

import copy
import json
import re
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny_models import expected_logits, oracle, save_adapter, tiny_inputs, tiny_model
from transformers import Conv1D

from ctx2lora import Engine
from ctx2lora_kernels.quant.packed_tensor import PackedTensor

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
INPUTS = tiny_inputs("llama", 3)
SIZES = {"hidden_size": 64, "intermediate_size": 160}


def in_words(fields, bits):
    """Along the last axis, from the low bits."""
    count = 32 // bits
    padded = np.pad(fields.numpy(), [(0, 0), (0, -fields.shape[1] % count)]).astype(np.uint32)
    shifted = padded.reshape(len(fields), -1, count) << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(shifted.sum(2, dtype=np.uint32).view(np.int32))


def sizes_for(inputs, deviation, *shape):
    return (0.5 + torch.rand(shape)) / deviation * inputs**-0.5


def bnb4(rows, inputs, kind="nf4", nested=False):
    count, table = rows * inputs, torch.linspace(-1, 1, 16) ** 3 + 0.01
    codes, blocks = torch.randint(16, (count,)), -(-count // 64)
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float32", "shape": [rows, inputs]}
    absmax = sizes_for(inputs, 0.4, blocks)
    tensors = {"weight.absmax": absmax, "weight.quant_map": table}
    if nested:
        inner, steps = torch.randint(256, (blocks,)), torch.linspace(-1, 1, 256) ** 3
        outer, offset = sizes_for(inputs, 1, -(-blocks // 256)), 2 * inputs**-0.5
        absmax = steps[inner] * outer[torch.arange(blocks) // 256] + offset
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        tensors |= {"weight.absmax": inner.byte(), "weight.nested_absmax": outer}
        tensors["weight.nested_quant_map"] = steps
    tensors["weight"] = (16 * codes[0::2] + codes[1::2]).byte()[:, None]
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = text
    values = table[codes].double() * absmax[torch.arange(count) // 64]
    return tensors, values.view(rows, inputs)


def bnb8(rows, inputs):
    codes, peaks = torch.randint(-127, 128, (rows, inputs)), sizes_for(inputs, 0.6, rows)
    tensors = {"weight": codes.char(), "SCB": peaks, "weight_format": torch.tensor(0).byte()}
    return tensors, codes.double() * peaks[:, None] / 127


def integers(rows, inputs, bits, group, symmetric, shuffled, dtype=torch.float16):
    index = torch.arange(inputs) // (inputs if group == -1 else group)
    index = index[torch.randperm(inputs)] if shuffled else index
    codes, grid = torch.randint(2**bits, (rows, inputs)), (rows, int(index.max()) + 1)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    scales = sizes_for(inputs, 0.4 * 2**bits, *grid).to(dtype)
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales[:, index].double()


def gptq(rows, inputs, bits=4, group=32, sym=True, desc_act=False, v2=False):
    codes, zeros, scales, index, values = integers(rows, inputs, bits, group, sym, desc_act)
    ones = 0 if v2 else in_words(torch.ones(1, 32 // bits).long(), bits)
    tensors = {"qweight": in_words(codes, bits).T, "qzeros": in_words(zeros.T, bits) - ones}
    return tensors | {"scales": scales.T, "g_idx": index}, values


def awq(rows, inputs):
    codes, zeros, scales, _, values = integers(rows, inputs, 4, 32, False, False)
    order = (torch.arange(0, rows, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    words = {"qweight": in_words(codes[order].T, 4), "qzeros": in_words(zeros[order].T, 4)}
    return words | {"scales": scales.T}, values


def packed_integers(rows, inputs, bits=4, group=32, symmetric=True, shuffled=False):
    options = (bits, group, symmetric, shuffled, torch.float32)
    codes, zeros, scales, index, values = integers(rows, inputs, *options)
    tensors = {"weight_packed": in_words(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([rows, inputs])
    tensors |= {} if symmetric else {"weight_zero_point": in_words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": index} if shuffled else {}), values


def w8a8(rows, inputs):
    codes, _, scales, _, values = integers(rows, inputs, 8, -1, True, False, torch.float32)
    tensors = {"weight": (codes - 128).char(), "weight_scale": scales}
    return tensors | {"input_scale": torch.ones(1)}, values


def fp8(rows, inputs, block=(128, 128), part="weight_scale_inv", exponents=False):
    height, width = (side or size for side, size in zip(block, (rows, inputs), strict=True))
    codes = (torch.randn(rows, inputs) * 2.0 ** torch.randint(-9, 6, (rows, inputs))).to(FP8)
    stored = scales = sizes_for(inputs, 10, -(-rows // height), -(-inputs // width))
    if exponents:
        stored = (127 + scales.log2()).byte()
        scales = 2.0 ** (stored.float() - 127)
    spread = scales[torch.arange(rows) // height][:, torch.arange(inputs) // width]
    stored = stored.flatten() if block == (0, 0) else stored
    return {"weight": codes, part: stored}, codes.double() * spread


def nvfp4(rows, inputs):
    codes, overall = torch.randint(16, (rows, inputs)), (500 + 100 * torch.rand(1)) * inputs**0.5
    scales = (100 + 100 * torch.rand(rows, inputs // 16)).to(FP8)
    tensors = {"weight_packed": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()}
    values = E2M1[codes] * scales.double().repeat_interleave(16, dim=1) / overall
    return tensors | {"weight_scale": scales, "weight_global_scale": overall}, values


def mxfp4(experts, inputs, rows):
    codes = torch.randint(16, (experts, rows, inputs // 32, 32))
    exponents = torch.randint(121, 124, codes.shape[:-1])
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    values = E2M1[codes] * 2.0 ** (exponents[..., None] - 127)
    return {"blocks": blocks, "scales": exponents.byte()}, values.flatten(2).mT


def compressed(layout, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"} | weights
    weights |= {"group_size": 32} if weights["strategy"] == "group" else {}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return config | {"ignore": ["lm_head"], "quantization_status": "compressed"}


BNB4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
compressed_fp8 = partial(compressed, "float-quantized", type="float", num_bits=8)
FORMATS = {
    "nf4": (BNB4, bnb4),
    "fp4, nested": (BNB4, partial(bnb4, kind="fp4", nested=True)),
    "llm.int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, bnb8),
    "w4a16": (compressed("pack-quantized"), packed_integers),
    "w4a16, asymmetric": (
        compressed("pack-quantized", symmetric=False),
        partial(packed_integers, symmetric=False),
    ),
    "w4a16, group index": (
        compressed("pack-quantized", actorder="group"),
        partial(packed_integers, shuffled=True),
    ),
    "w8a16": (
        compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
        partial(packed_integers, bits=8, group=-1, symmetric=False),
    ),
    "w8a8": (compressed("int-quantized", num_bits=8, strategy="channel"), w8a8),
    "fp8 by tensor": (
        compressed_fp8(strategy="tensor"),
        partial(fp8, block=(0, 0), part="weight_scale"),
    ),
    "fp8 by channel": (
        compressed_fp8(strategy="channel"),
        partial(fp8, block=(1, 0), part="weight_scale"),
    ),
    "fp8 by block": (
        compressed_fp8(strategy="block", block_structure=[16, 32]),
        partial(fp8, block=(16, 32), part="weight_scale"),
    ),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
        nvfp4,
    ),
    "gptq": (GPTQ, gptq),
    "gptq, desc_act": (
        GPTQ | {"sym": False, "desc_act": True, "group_size": 128},
        partial(gptq, sym=False, desc_act=True, group=128),
    ),
    "gptq v2": (
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2", "group_size": -1},
        partial(gptq, sym=False, v2=True, group=-1),
    ),
    "gptq, 8 bits": (GPTQ | {"bits": 8, "sym": False}, partial(gptq, bits=8, sym=False)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "block fp8": (BLOCK_FP8, fp8),
    "block fp8, exponents": (BLOCK_FP8, partial(fp8, part="scale", exponents=True)),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}


def save_quantised(folder, name, architecture="llama", **sizes):
    """Gives a function that makes the float model with the same weights."""
    (config, make), model = FORMATS[name], tiny_model(architecture, **SIZES | sizes)
    turned = {f"{path}.weight" for path, m in model.named_modules() if isinstance(m, Conv1D)}
    model.save_pretrained(folder)
    floats, tensors = load_file(folder / "model.safetensors"), {}
    for key, tensor in floats.items():
        is_linear = re.search(r"(_proj\w*|\.w[123])\.weight$", key) or key in turned
        if name == "mxfp4" and key.endswith("_proj"):
            parts, floats[key] = make(*tensor.shape)
            tensors |= {f"{key}_{part}": value for part, value in parts.items()}
        elif name != "mxfp4" and is_linear:
            parts, values = make(*(tensor.T if key in turned else tensor).shape)
            floats[key] = values.T if key in turned else values
            tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            tensors[key] = tensor.clone()
    floats = {key: value.float().clone() for key, value in floats.items()}
    dense = type(model).from_pretrained(None, config=model.config, state_dict=floats)
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config=config)
    return lambda: copy.deepcopy(dense)


def write_tensors(folder, tensors):
    contiguous = {key: value.contiguous().clone() for key, value in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def changed(folder, changes):
    """None removes a tensor, and a function replaces one."""
    tensors = load_file(folder / "model.safetensors")
    for key, change in changes.items():
        tensors[key] = change(tensors[key]) if callable(change) else change
    write_tensors(folder, {key: value for key, value in tensors.items() if value is not None})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def packed_names(model):
    return {name for name, p in model.model.named_parameters() if isinstance(p, PackedTensor)}


@torch.no_grad()
def check_against_peft(model, dense, folder, on_runner=True, **recipe):
    """The error is under a thousandth of the adapter's effect."""
    adapter = save_adapter(dense(), folder / "adapter", **recipe)
    model.load_adapter(adapter, "a")
    names, seen = ["a", None, "a"], INPUTS["attention_mask"].bool()
    expected, bare = expected_logits(dense, {"a": adapter}, names, INPUTS), dense()(**INPUTS).logits
    error = (model(**INPUTS, adapter_names=names).logits - expected)[seen].norm()
    assert error < 1e-3 * (expected - bare)[seen].norm()
    engine, prompt = Engine(model), INPUTS["input_ids"][:1]
    assert engine.path.startswith("the runner") == on_runner
    (done,) = engine.generate(prompt.tolist(), ["a"], max_new_tokens=3, ignore_eos=True)
    theirs = oracle(dense(), adapter).generate(prompt, max_new_tokens=3, eos_token_id=None)
    assert done.token_ids == theirs[0, -3:].tolist()
