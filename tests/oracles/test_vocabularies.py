"""Our GGUF tokenizers against the ids that llama.cpp's tests expect. Run `make test-oracles`."""

import os
from pathlib import Path

import pytest

from ctx2lora import Ctx2LoraError
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"
MATCHED = ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder"]
MATCHED += ["command-r", "deepseek-coder", "falcon", "gpt-2", "mpt"]


def path_of(name, suffix=""):
    return Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf{suffix}")


@pytest.mark.parametrize("name", MATCHED)
def test_the_ids_are_llama_cpp_s_and_spell_the_text(name):
    tokenizer = load_tokenizer(path_of(name))
    texts = path_of(name, ".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    rows = [[*map(int, line.split())] for line in path_of(name, ".out").read_text().splitlines()]
    assert len(texts) > 40
    for text, ids in zip(texts, rows, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("name", "cause"), [("deepseek-llm", "deepseek-llm"), ("bert-bge", "bert")]
)
def test_the_others_refuse_text_by_name(name, cause):
    with pytest.raises(Ctx2LoraError, match=f"'{cause}'.* not supported"):
        load_tokenizer(path_of(name)).encode("Hello")
