"""Tiny hypernetworks, in the layout of the authors' checkpoints."""

import sys
from types import ModuleType
from unittest import mock

import torch


def authors_tensors(layers=2, hidden=32, inner=56, d=8, rank=2, shared_z=False, self_blocks=False):
    """Random, with the names and shapes of the authors' for `down_proj`."""
    P = "aggregator.perceiver"
    shapes = {
        f"{P}.modality_projection.{n}_proj.weight": (4 * hidden, hidden) for n in ("gate", "up")
    }
    shapes[f"{P}.modality_projection.down_proj.weight"] = (d, 4 * hidden)
    for name, latents, blocks in (
        ("encoder", 3, 2),
        ("decoder", rank * (layers if shared_z else 1), 1),
    ):
        shapes |= {f"{P}.{name}.latents_q": (latents, d), f"{P}.{name}.layernorm.weight": (d,)}
        for block in range(blocks):
            norms = ["input_latents", "post_attention", "pre_ff", "post_ff"]
            norms += [] if self_blocks and block else ["input_context"]
            parts = {f"{norm}_layernorm": (d,) for norm in norms}
            parts |= {"self_attn.q_proj": (2048, d), "self_attn.o_proj": (d, 2048)}
            parts |= {"self_attn.k_proj": (512, d), "self_attn.v_proj": (512, d)}
            parts |= {
                "mlp.gate_proj": (4 * d, d),
                "mlp.up_proj": (4 * d, d),
                "mlp.down_proj": (d, 4 * d),
            }
            shapes |= {f"{P}.{name}.layers.{block}.{part}.weight": s for part, s in parts.items()}
    shapes |= {f"layers.0.layers.{n}.{part}": (d,) for n in (0, 4) for part in ("weight", "bias")}
    for n, inputs, outputs in ((1, d, 4 * d), (3, 4 * d, d)):
        shapes[f"layers.0.layers.{n}.weight"] = (layers, inputs, outputs)
        shapes[f"layers.0.layers.{n}.bias"] = (1, layers, 1, 1, outputs)
    shapes["head.weight"] = (layers, d, inner + hidden)
    for side, width in (("A", inner), ("B", hidden)):
        shapes[f"bias_{side}.down_proj"] = (layers, rank, width)
        shapes[f"scaler_{side}.down_proj"] = (1, layers, rank, 1)
    generator = torch.Generator().manual_seed(0)
    return {
        key: torch.randn(shape, generator=generator) * (0.1 if key.startswith("bias") else 0.5)
        for key, shape in shapes.items()
    }


def save_as_authors(path, tensors, base="base", encoder=None, **changes):
    """Pickled under the names of their classes, which are not installed."""
    modules = {}

    def instance(name, **fields):
        module, _, kind = name.rpartition(".")
        for depth in range(module.count(".") + 1):
            parent = module.rsplit(".", depth)[0]
            modules.setdefault(parent, ModuleType(parent))
        setattr(modules[module], kind, type(kind, (), {"__module__": module}))
        made = getattr(modules[module], kind)()
        vars(made).update(fields)
        return made

    layers, rank, inner = tensors["bias_A.down_proj"].shape
    config = {
        "lora_config": instance(
            "peft.tuners.lora.config.LoraConfig",
            r=rank,
            lora_alpha=1.5,
            target_modules={"down_proj"},
        ),
        "aggregator_config": instance("ctx_to_lora.modeling.aggregator.AggregatorConfig"),
        "layer_indices": torch.arange(layers),
        "feature_sizes": (
            {"down_proj": inner},
            {"down_proj": tensors["bias_B.down_proj"].shape[2]},
        ),
    }
    encoder = {"ctx_encoder_type": "per_layer_activations", "layer_idx": None} | (encoder or {})
    entries = {
        "base_model_name_or_path": str(base),
        "hypernet_config": instance(
            "ctx_to_lora.modeling.hypernet.HypernetConfig", **config | changes
        ),
        "ctx_encoder_args": instance("ctx_to_lora.configs.CtxEncoderArguments", **encoder),
    }
    with mock.patch.dict(sys.modules, modules):
        torch.save({f"_orig_mod.{key}": value for key, value in tensors.items()} | entries, path)
    return path


def words(count, seed=0):
    ids = torch.randint(30, 97, (count,), generator=torch.Generator().manual_seed(seed))
    return " ".join(f"w{n}" for n in ids.tolist())
