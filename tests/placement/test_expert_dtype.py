"""The dtype that estimates of time take from a model's config files."""

import pytest
from engine_traces import write_config, write_lines

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import TimeModel, Trace
from ctx2lora.placement.cost.time_model import unit_costs
from ctx2lora.placement.models import read_model


def groups(*schemes, **fields):
    made = {
        f"group_{number}": {"weights": {"num_bits": bits, "type": kind}, "targets": targets}
        for number, (bits, kind, *targets) in enumerate(schemes)
    }
    return {"quant_method": "compressed-tensors", "config_groups": made, **fields}


def by_layer(algorithms):
    layers = {name: {"quant_algo": each} for name, each in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def in_layers(part, layers=(1, 2, 3)):
    return [f"model.layers.{layer}.{part}" for layer in layers]


EXPERTS = in_layers("mlp.experts.0.up_proj")
OTHERS = in_layers("self_attn.o_proj") + in_layers("mlp.shared_experts.up_proj")
DRAFTS = ["mtp.layers.1.mlp.experts", "model.layers.4.mlp.experts"]
PACKINGS = [
    (None, "bfloat16"),
    ({"quant_method": "fp8", "modules_to_not_convert": OTHERS}, "fp8"),
    ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router"]}, "fp4"),
    ({"quant_method": "gptq", "bits": 4}, "int4"),
    ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
    ({"quant_method": "w4afp8"}, "int4"),
    ({"quant_algo": "W4A8_AWQ"}, "int4"),
    ({"quant_algo": "W4A8_NVFP4_FP8"}, "fp4"),
    ({"quant_algo": "FP8", "exclude_modules": ["*mlp.experts*"]}, "bfloat16"),
    ({"quant_algo": "FP8", "exclude_modules": in_layers("mlp.experts*", [1])}, "fp8"),
    ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "fp4"),
    (groups((8, "float")), "fp8"),
    (groups((4, "int", "Linear"), ignore=["re:.*shared_experts.*", "re:.*mlp.gate$"]), "int4"),
    (groups((8, "float", "Linear"), (4, "float", *EXPERTS)), "fp4"),
    (groups((8, "float", "re:.*self_attn.*"), (4, "int", "re:.*(gate|up|down)_proj$")), "int4"),
    (groups((4, "int", r"re:.*mlp\.experts.*"), (8, "float", "re:^(?!.*experts).*")), "int4"),
    (groups((8, "float", *OTHERS)), "bfloat16"),
    (groups((8, "float", "Linear"), (4, "int", "re:.*(shared_experts|experts).*")), "int4"),
    (by_layer(dict.fromkeys(OTHERS, "FP8") | dict.fromkeys(EXPERTS, "W4A16_NVFP4")), "fp4"),
    (
        by_layer(dict.fromkeys(EXPERTS, "NVFP4") | dict.fromkeys([EXPERTS[0], *DRAFTS], "FP8")),
        "fp4",
    ),
    (by_layer(dict.fromkeys(OTHERS, "FP8")), "bfloat16"),
]


@pytest.mark.parametrize(("packing", "dtype"), PACKINGS)
def test_the_dtype_is_the_routed_experts_own_in_either_file(packing, dtype, tmp_path):
    config = write_config(tmp_path, num_hidden_layers=4, quantization_config=packing)
    assert read_model(config).expert_size.dtype == dtype
    write_config(tmp_path, num_hidden_layers=4)
    write_lines(tmp_path / "hf_quant_config.json", [{"quantization": packing}])
    assert [read_model(source).expert_size.dtype for source in (config, tmp_path)] == [dtype, dtype]


@pytest.mark.parametrize("packing", [{"quant_method": "gptq", "bits": 3}, {"quant_method": "aqlm"}])
def test_a_quantisation_of_unknown_size_needs_the_dtype(packing, tmp_path):
    counts = write_lines(tmp_path / "counts.json", [{"logical_count": [[1] * 12] * 2}])
    trace = Trace.load(counts, model=write_config(tmp_path, quantization_config=packing))
    with pytest.raises(Ctx2LoraError, match="--dtype"):
        unit_costs(None, trace)
    assert unit_costs(TimeModel(dtype="int4"), trace).expert.nbytes == 3 * 7168 * 2048 / 2
