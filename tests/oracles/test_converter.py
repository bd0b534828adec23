"""Files from llama.cpp's own converter, against the models that it was given and its own logits."""

import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch
from converted_models import MODELS, convert, float_model, save
from engine_cases import prompt_of
from tiny_models import oracle, save_adapter

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.checkpoints.loading import load_model
from ctx2lora_kernels.quant import PackedTensor
from ctx2lora_kernels.testing.cases import relative_error

pytestmark = pytest.mark.skipif(
    "LLAMA_CPP_SOURCE" not in os.environ, reason="run `make test-oracles`"
)

PROMPT = prompt_of(50)  # past LongRoPE's limit, since llama.cpp goes by the size of its context
OPTIONS = {
    "floats": ["--outtype", "f32"],
    "fused": ["--outtype", "f32", "--fuse-qkv"],
    "packed": ["--outtype", "q8_0"],
    "packed and fused": ["--outtype", "q8_0", "--fuse-qkv"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("converted"), {}
    for name in MODELS:
        save(name, root / name)
        for kind, options in OPTIONS.items():
            jobs[name, kind] = root / name, root / f"{name} {kind}.gguf", options
    convert(list(jobs.values()))
    return {key: file for key, (_, file, _) in jobs.items()}


@torch.no_grad()
def logprobs(model):
    return model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(1)


def engine_logprobs(model, name=None):
    """Of each token of the prompt but the first."""
    engine = Engine(model, cache_tokens=128, batch_size=2, batch_tokens=24)
    assert engine.path.startswith("the runner")
    (done,) = engine.generate([PROMPT], [name], max_new_tokens=0, prompt_logprobs=0)
    return torch.tensor(
        [each[token] for each, token in zip(done.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    )


def assert_gives(found, expected):
    torch.testing.assert_close(
        found, expected[range(len(PROMPT) - 1), PROMPT[1:]], rtol=0, atol=2e-4
    )


@pytest.mark.parametrize("kind", ["floats", "fused"])
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_the_model(name, kind, files):
    assert (
        relative_error(logprobs(load_model(files[name, kind])), logprobs(float_model(name))) < 1e-5
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_of_the_original_fits(name, files, tmp_path):
    targets = r"(?!.*visual).*(attn|conv)\.\w*proj\w*"
    folder = save_adapter(float_model(name), tmp_path, target_modules=targets)
    model = MultiLoraModel.from_pretrained(files[name, "floats"])
    model.load_adapter(folder, "a")
    assert_gives(engine_logprobs(model, "a"), logprobs(oracle(float_model(name), folder)))


@pytest.mark.parametrize("kind", ["packed", "packed and fused"])
@pytest.mark.parametrize("name", MODELS)
def test_a_quantised_file_stays_packed(name, kind, files, caplog):
    model, floats = (
        MultiLoraModel.from_pretrained(files[name, kind]),
        load_model(files[name, "floats"]),
    )
    assert "held as floats" not in caplog.text
    state, exact = model.model.state_dict(), floats.state_dict()
    assert max(relative_error(state[key], exact[key]) for key in exact) < 0.01
    weights = dict(model.model.named_parameters())
    large = [key for key in weights if "proj" in key and "bias" not in key and "norm" not in key]
    unpacked = [key for key in large if not isinstance(weights[key], PackedTensor)]
    assert all("router" in key or "per_layer_model" in key for key in unpacked)
    floats.load_state_dict(state)
    assert_gives(engine_logprobs(model), logprobs(floats))


def llama_cpps_logits(path, prompt):
    from ctx2lora.bench.models.llama_cpp_process import all_logits

    return all_logits(path, [prompt], threads=1)[0]


@pytest.fixture(scope="module")
def llama_cpp():
    if not find_spec("llama_cpp"):
        pytest.skip("run `make test-llama-cpp`")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield lambda path: torch.from_numpy(
            process.submit(llama_cpps_logits, str(path), PROMPT).result()
        )


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpps_logits(name, files, llama_cpp):
    """It rounds its cache to fp16."""
    theirs = llama_cpp(files[name, "floats"])
    with torch.no_grad():
        ours = MultiLoraModel.from_pretrained(files[name, "floats"])(torch.tensor([PROMPT])).logits[
            0
        ]
    assert torch.tensor(list(map(relative_error, ours, theirs))).median() < 5e-3
