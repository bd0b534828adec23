"""Tiny models with towers, and batches in which each row has its own number of images or sounds."""

import torch
import transformers as hf
from tiny_models import DECODER, VOCABULARY

PLACEHOLDER, LENGTH = 5, 44
CLIP = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
    "initializer_range": 0.15,
}
LLAMA = {"text_config": DECODER | {"model_type": "llama"}, "image_token_id": PLACEHOLDER}
QWEN_TEXT = DECODER | {
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2, "initializer_range": 0.15}
QWEN = {"text_config": QWEN_TEXT, "image_token_id": PLACEHOLDER, "vision_start_token_id": 4}
CONFIGS = {
    "llava": lambda: hf.LlavaConfig(
        vision_config=CLIP, text_config=dict(LLAMA["text_config"]), image_token_index=PLACEHOLDER
    ),
    "llava_next": lambda: hf.LlavaNextConfig(
        vision_config=dict(CLIP),
        text_config=dict(LLAMA["text_config"]),
        image_token_index=PLACEHOLDER,
        image_grid_pinpoints=[[8, 8], [8, 16]],
    ),
    "idefics3": lambda: hf.Idefics3Config(vision_config=CLIP, pad_token_id=0, **LLAMA),
    "gemma3": lambda: hf.Gemma3Config(
        text_config=DECODER | {"head_dim": 8},
        vision_config=CLIP,
        mm_tokens_per_image=1,
        image_token_index=PLACEHOLDER,
    ),
    "qwen2_vl": lambda: hf.Qwen2VLConfig(
        vision_config=QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}, **QWEN
    ),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        vision_config=QWEN_TOWER
        | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        **QWEN,
    ),
    "qwen2_audio": lambda: hf.Qwen2AudioConfig(
        audio_config={"num_mel_bins": 4, "d_model": 16, "encoder_ffn_dim": 24, "encoder_layers": 1}
        | {"encoder_attention_heads": 2, "max_source_positions": 8, "initializer_range": 0.15},
        text_config=dict(DECODER),
        audio_token_index=PLACEHOLDER,
    ),
}


def multimodal_model(kind):
    torch.manual_seed(0)
    config = CONFIGS[kind]()
    model = getattr(hf, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def multimodal_inputs(kind, counts):
    """Where the model allows it, every second item is larger."""
    torch.manual_seed(1)
    total = sum(counts)
    is_large = [number % 2 for number in range(total)]
    images = torch.randn(total, 3, 8, 8)
    if kind == "llava_next":
        sizes = [10 + 4 * large for large in is_large]
        inputs = {
            "pixel_values": torch.randn(total, 3, 3, 8, 8),
            "image_sizes": torch.tensor([[8, 8 + 8 * large] for large in is_large]),
        }
    elif kind == "idefics3":
        rows = torch.nn.utils.rnn.pad_sequence(images.split(counts), batch_first=True)
        sizes, inputs = [1] * total, {"pixel_values": rows}
    elif kind in ("qwen2_vl", "qwen3_vl"):
        grids = torch.tensor([[1, 2, 2 + 2 * large] for large in is_large])
        sizes = [1 + large for large in is_large]
        inputs = {"pixel_values": torch.randn(4 * sum(sizes), 24), "image_grid_thw": grids}
    elif kind == "qwen2_audio":
        sizes = [2 + 2 * large for large in is_large]
        mask = torch.arange(16) < 4 * torch.tensor(sizes)[:, None]
        inputs = {
            "input_features": torch.randn(total, 4, 16),
            "feature_attention_mask": mask.long(),
        }
    else:
        sizes, inputs = [4 if kind == "llava" else 1] * total, {"pixel_values": images}
    ids, remaining = torch.randint(10, VOCABULARY, (len(counts), LENGTH)), iter(sizes)
    for row, count in enumerate(counts):
        marks = [t for _ in range(count) for t in [4, *[PLACEHOLDER] * next(remaining)]]
        ids[row, 1 : 1 + len(marks)] = torch.tensor(marks, dtype=torch.long)
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == PLACEHOLDER).long()
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
