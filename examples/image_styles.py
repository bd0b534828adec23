"""One batch of images with a style each, under guidance. It needs diffusers and PEFT.

python examples/image_styles.py PIPELINE STYLE.safetensors STYLE.safetensors ...

The pipeline is Stable Diffusion 1 or 2, and the styles are LoRA files of diffusers or kohya.
"""

import sys

import torch
from diffusers import DiffusionPipeline
from peft import get_peft_model_state_dict

import ctx2lora

pipeline, *styles = sys.argv[1:]
pipe = DiffusionPipeline.from_pretrained(pipeline).to(
    "cuda" if torch.cuda.is_available() else "cpu"
)

# diffusers converts each file. A style may adapt the UNet, the text encoder or both.
adapters = {}
for style in styles:
    pipe.load_lora_weights(style, adapter_name="style")
    for part in ("unet", "text_encoder"):
        network = getattr(pipe, part)
        if config := getattr(network, "peft_config", {}).get("style"):
            tensors = get_peft_model_state_dict(network, adapter_name="style")
            adapters[part, style] = ctx2lora.Adapter.from_state_dict(tensors, config)
    pipe.unload_lora_weights()

models = {part: ctx2lora.MultiLoraModel(getattr(pipe, part)) for part in ("unet", "text_encoder")}
for (part, style), adapter in adapters.items():
    models[part].load_adapter(adapter, style)


def names(part: str) -> list[str | None]:
    return [style if style in models[part].adapters else None for style in styles]


# Under guidance, the text encoder runs once for the prompts and once for the negative prompts. The
# UNet gets both halves in one batch, so it has two rows for each image.
with models["text_encoder"].using(names("text_encoder")), models["unet"].using(2 * names("unet")):
    images = pipe(
        ["a lighthouse at dusk"] * len(styles),
        generator=[torch.Generator().manual_seed(0) for _ in styles],
        num_inference_steps=20,
        guidance_scale=7.5,
    ).images

for number, image in enumerate(images):
    image.save(f"style-{number}.png")
    print(f"style-{number}.png has the style {styles[number]}")
