"""The wrapper in a diffusers pipeline, against weights into which the adapter was merged."""

import json
import sys

import pytest
import torch
from lowra_files import write_subset

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora.adapters.lowra import import_subset
from ctx2lora.model.inspecting import inspect_adapter

pytestmark = pytest.mark.slow
COMPONENTS = ("unet", "text_encoder")


def new_pipeline():
    from tiny_pipeline import tiny_pipeline

    return tiny_pipeline()


def draw(pipe, count, **options):
    generators = [torch.Generator().manual_seed(0) for _ in range(count)]
    options |= {"generator": generators, "num_inference_steps": 2, "output_type": "latent"}
    return pipe(["a cat"] * (count // options.get("num_images_per_prompt", 1)), **options).images


@pytest.fixture(scope="module")
def lowra(tmp_path_factory):
    """The data set's layers under their names in transformers 4, imported, and their changes."""
    from tiny_pipeline import UNET_TARGETS

    folder, pipe = tmp_path_factory.mktemp("lowra"), new_pipeline()
    pipe.save_pretrained(folder / "pipe")
    layers = {
        (component, f"{prefix}{name}.weight"): module.weight.flatten(1)
        for component, prefix in (("unet", ""), ("text_encoder", "text_model."))
        for name, module in getattr(pipe, component).named_modules()
        if name.endswith((*UNET_TARGETS, "q_proj", "out_proj", "fc1"))
    }
    changes = write_subset(folder / "subset", layers, float)
    import_subset(folder / "subset", folder / "out")
    return folder, changes


@torch.no_grad()
def merged(changes):
    pipe = new_pipeline()
    for name, (b, a) in changes.items():
        is_text = name.startswith("text_model.")
        network = pipe.text_encoder if is_text else pipe.unet
        named = dict(network.named_parameters())
        weight = named.get(name, named.get(name.removeprefix("text_model.")))
        weight += (b @ a).view_as(weight)
    return pipe


@pytest.fixture
def wrapped(lowra):
    pipe = new_pipeline()
    unet, text = (MultiLoraModel(getattr(pipe, each)) for each in COMPONENTS)
    for model, component in zip((unet, text), COMPONENTS, strict=True):
        for number in (3, 7):
            model.load_adapter(
                lowra[0] / "out" / component / f"0{number}-run-{number}", str(number)
            )
    return pipe, unet, text


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_lowra_adapters_draw_a_batch_in_one_pass(lowra, wrapped, caplog):
    (pipe, unet, text), names = wrapped, ["7", None, "3"]
    with unet.using(2 * names), text.using(names):
        latents = draw(pipe, 3)
    expected = [draw(merged(lowra[1][int(name)] if name else {}), 1) for name in names]
    assert_same(latents, torch.cat(expected))
    assert torch.pdist(latents.flatten(1)).min() > 0.5
    assert "once for each" not in caplog.text
    assert_same(draw(pipe, 1), expected[1])


def test_one_name_serves_however_the_pipeline_repeats_its_rows(lowra, wrapped):
    pipe, unet, text = wrapped
    with unet.using("3"), text.using("3"):
        latents = draw(pipe, 4, num_images_per_prompt=2)
    assert_same(latents, draw(merged(lowra[1][3]), 4, num_images_per_prompt=2))


@pytest.mark.parametrize("names", [["3", "7"], ["3", "3"]])
def test_a_name_for_each_prompt_is_not_stretched_over_guidance(wrapped, names):
    pipe, unet, _ = wrapped
    with unet.using(names), pytest.raises(Ctx2LoraError, match=r"2 names.* 4 rows"):
        draw(pipe, 2)


@pytest.mark.parametrize("component", COMPONENTS)
def test_inspect_finds_the_component(lowra, component):
    folder, _ = lowra
    adapter = str(folder / "out" / component / "03-run-3")
    found = inspect_adapter(adapter, str(folder / "pipe"))
    assert (found["servable"], found["component"], found["ranks"]) == (True, component, [2, 3, 4])
    assert inspect_adapter(adapter, str(folder / "pipe" / component))["servable"]
    other = next(each for each in COMPONENTS if each != component)
    assert "no such module" in inspect_adapter(adapter, str(folder / "pipe" / other))["reason"]


def test_inspect_builds_only_networks_and_needs_diffusers(lowra, tmp_path, monkeypatch):
    adapter = str(lowra[0] / "out" / "unet" / "03-run-3")
    config = {"_diffusers_version": "0.30.0", "_class_name": "DiffusionPipeline"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Ctx2LoraError, match="no network"):
        inspect_adapter(adapter, str(tmp_path))
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(Ctx2LoraError, match="so install that"):
        inspect_adapter(adapter, str(lowra[0] / "pipe"))


def test_the_pipelines_own_strength_is_refused_and_not_ignored(wrapped):
    pipe, unet, _ = wrapped
    with unet.using("3"):
        assert_same(draw(pipe, 1, cross_attention_kwargs={"scale": 1.0}), draw(pipe, 1))
        with pytest.raises(Ctx2LoraError, match=r"cross_attention_kwargs.*0\.3"):
            draw(pipe, 1, cross_attention_kwargs={"scale": 0.3})
