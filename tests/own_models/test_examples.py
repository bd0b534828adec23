"""The scripts in examples/ run, and give what PEFT and diffusers give for each adapter alone."""

import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from tiny_models import save_adapter
from transformers import AutoModel

EXAMPLES = Path(__file__).parents[2] / "examples"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name, *arguments):
        assert len((EXAMPLES / name).read_text().splitlines()) < 60
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_own_block(example, capsys):
    example("own_block.py")
    assert "changed: [False, False, True]" in capsys.readouterr().out


def test_embeddings_without_files(example):
    names = example("embeddings.py")
    similarities = torch.cosine_similarity(names["embeddings"], names["all_legal"])
    assert (similarities > 0.9999).tolist() == [True, False, False]


def test_embeddings(example, tmp_path):
    from sentence_transformers import SentenceTransformer

    folders = [
        save_adapter(AutoModel.from_pretrained(MINILM), tmp_path / str(n), n) for n in (1, 2)
    ]
    names = example("embeddings.py", *folders)
    for row, folder in enumerate([*folders, None]):
        alone = SentenceTransformer(MINILM, device="cpu")
        if folder is not None:
            peft.PeftModel.from_pretrained(alone[0].auto_model, folder).eval()
        expected = alone.encode(names["texts"], convert_to_tensor=True)
        torch.testing.assert_close(names["embeddings"][row].cpu(), expected[row], rtol=0, atol=1e-5)
        if row == 0:
            torch.testing.assert_close(names["all_legal"].cpu(), expected, rtol=0, atol=1e-5)


def kohya_file(path, pipe):
    """On the UNet and the text encoder, with ranks and alphas that differ between layers."""
    from tiny_pipeline import UNET_TARGETS

    tensors = {}
    for prefix, network, targets in (
        ("lora_unet_", pipe.unet, UNET_TARGETS),
        ("lora_te_text_model_", pipe.text_encoder, ["q_proj", "out_proj", "fc1"]),
    ):
        for name, module in network.named_modules():
            if name.endswith(tuple(targets)):
                key, rank = prefix + name.replace(".", "_"), 2 + 2 * ("to_v" in name)
                outputs, inputs, *kernel = module.weight.shape
                tensors[f"{key}.lora_down.weight"] = torch.randn(rank, inputs, *kernel) / 4
                tensors[f"{key}.lora_up.weight"] = torch.randn(outputs, rank, *kernel) / 4
                tensors[f"{key}.alpha"] = torch.tensor(1.0 + ("to_k" in name))
    save_file(tensors, path)
    return path


def test_image_styles(example, tmp_path, caplog):
    from tiny_pipeline import tiny_pipeline

    (pipe := tiny_pipeline()).save_pretrained(tmp_path / "pipe")
    kohya = kohya_file(tmp_path / "kohya.safetensors", pipe)
    targets = ["to_q", "to_v", "to_out.0"]
    pipe.unet.add_adapter(peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False))
    pipe.save_lora_weights(tmp_path, unet_lora_layers=peft.get_peft_model_state_dict(pipe.unet))
    styles = [kohya, tmp_path / "pytorch_lora_weights.safetensors"]

    images = example("image_styles.py", tmp_path / "pipe", *styles)["images"]
    assert "once for each" not in caplog.text

    def alone(style):
        pipe = tiny_pipeline()
        if style is not None:
            pipe.load_lora_weights(style)
        generator = torch.Generator().manual_seed(0)
        return pipe("a lighthouse at dusk", generator=generator, num_inference_steps=20).images[0]

    def distance(first, second):
        return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()

    for image, style in zip(images, styles, strict=True):
        assert distance(image, alone(style)) <= 1
        assert distance(image, alone(None)) > 10


def test_both_rewards_rise(example):
    history = torch.tensor(example("train_rewards.py", 10)["history"])
    assert (history[-2:].mean(0) > history[:2].mean(0) + 0.1).all()
