import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tiny_models import MOE_ARCHITECTURES, tiny_model, word_tokenizer

import ctx2lora
from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Trace, record
from ctx2lora.placement.traces.prompt_sets import read_prompt_set

PROMPTS = ["w5 w6 w7 w8 w9", "w10", "w11 w12 w13"]


def recorded(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.iterdir())]


@torch.no_grad()
def routed_alone(model, prompt, steps):
    """From the routers' logits, for one unpadded prompt and its continuation."""
    ids = torch.tensor([word_tokenizer().encode(prompt)])
    ids = model.generate(ids, max_new_tokens=steps + 1, do_sample=False)[:, :-1]
    logits = []
    for path, module in model.named_modules():
        if path.endswith((".gate", ".router")) and "attention" not in path:
            module.register_forward_hook(lambda _, __, output: logits.append(output))
    model(ids)
    width = max(
        each.shape[-1] for each in logits[0] if isinstance(each, torch.Tensor) and each.dim() > 1
    )
    full = [
        [x for x in out if getattr(x, "shape", None) == (ids.shape[1], width)][-1] for out in logits
    ]
    return torch.stack(full, 1).topk(2).indices.sort().values.tolist()


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe", "gpt_oss", "llama4", "jetmoe"])
def test_it_records_what_each_prompt_gets_alone(architecture, patched, tmp_path):
    model = tiny_model(architecture)
    if patched:
        ctx2lora.patch(model)
    assert record(model, word_tokenizer(), PROMPTS, tmp_path / "out", decode_steps=3) == 3
    for prompt, request in zip(PROMPTS, recorded(tmp_path / "out"), strict=True):
        assert len(request["prefill_steps"]) == len(prompt.split())
        steps = request["prefill_steps"] + request["decode_steps"]
        actual = [[sorted(ids) for ids in step.values()] for step in steps]
        assert actual == routed_alone(tiny_model(architecture), prompt, 3)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("architecture", [*MOE_ARCHITECTURES, "phimoe"])
def test_the_archive_states_experts_and_layers(architecture, tmp_path):
    model = tiny_model(architecture)
    record(model, word_tokenizer(), [("w5 w6", "../标签")], tmp_path / "a.tar.gz", decode_steps=0)
    trace = Trace.load(tmp_path / "a.tar.gz")
    assert trace.layers == ((1,) if architecture == "deepseek_v3" else (0, 1))
    assert trace.experts == len(
        model.model.layers[1].get_submodule(_block(model)).experts.down_proj
    )
    assert (trace.labels, trace.phases, trace.notes) == (("../标签",), ("prefill",), ())


def _block(model):
    return "mlp" if hasattr(model.model.layers[1], "mlp") else "block_sparse_moe"


def test_a_row_that_has_ended_is_not_recorded_further(tmp_path):
    model, tokenizer = tiny_model("mixtral"), word_tokenizer()
    answer = model.generate(torch.tensor([[10]]), max_new_tokens=3, do_sample=False)[0, 1:].tolist()
    model.generation_config.eos_token_id = [answer[2]]
    record(model, tokenizer, PROMPTS, tmp_path / "out", decode_steps=6)
    lengths = [len(request["decode_steps"]) for request in recorded(tmp_path / "out")]
    assert lengths[1] == answer.index(answer[2]) < max(lengths)


def test_prompt_files_of_each_kind(tmp_path):
    rows = [{"prompt": "a b", "label": "x"}, {"prompt": "中文", "label": None}]
    (tmp_path / "p.txt").write_bytes("a b\r\n\r\n中文\r\n".encode("utf-8-sig"))
    (tmp_path / "p.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    for name, label in (("p.txt", "p"), ("p.jsonl", "x"), ("p.parquet", "x")):
        assert [p[1:] for p in read_prompt_set(tmp_path / name)] == [("a b", label), ("中文", "p")]
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n{"question": "b"}')
    with pytest.raises(Ctx2LoraError, match="line 2: there is no"):
        list(read_prompt_set(tmp_path / "p.jsonl"))


def write_index(folder, tokens, spans=((5000, 5004), (5004, 5008))):
    np.save(folder / "token_dataset_shard_10_split_train.npy", tokens)
    row = {
        "token_positions": [{"batch_idx": 7, "start_pos": a, "end_pos": b} for a, b in spans],
        "split": "train",
        "token_dataset_path": "/home/author/token_dataset_shard_10_split_train.npy",
    }
    pq.write_table(pa.Table.from_pylist([row]), folder / "index.parquet")
    return folder / "index.parquet"


def test_token_shards_are_cut_by_their_index_and_encoded_again(tmp_path):
    index = write_index(tmp_path, np.arange(10, 18, dtype=np.uint16).reshape(2, 4))
    word_tokenizer(reverse=True).save_pretrained(tmp_path / "theirs")
    model, tokenizer, options = tiny_model("mixtral"), word_tokenizer(), {"decode_steps": 1}
    record(model, tokenizer, index, tmp_path / "a", shard_tokenizer=tmp_path / "theirs", **options)
    texts = [("w86 w85 w84 w83", "train"), ("w82 w81 w80 w79", "train")]
    record(model, tokenizer, texts, tmp_path / "b", **options)
    assert recorded(tmp_path / "a") == recorded(tmp_path / "b")
    for tokens, cause in ((np.arange(7), "a span needs 8"), (np.zeros(8), "integers")):
        with pytest.raises(Ctx2LoraError, match=cause):
            list(read_prompt_set(write_index(tmp_path, tokens)))


def test_refusals_write_nothing(tmp_path):
    (tmp_path / "kept.tar.gz").write_text("earlier")
    for model, output, cause in (
        (tiny_model("llama"), "a", "no MoE layers"),
        (tiny_model("t5"), "a", "decoder-only"),
        (tiny_model("mixtral", max_position_embeddings=66), "a", "prompt 1: 5 tokens and 64"),
        (tiny_model("mixtral"), "kept.tar.gz", "exists already"),
    ):
        with pytest.raises(Ctx2LoraError, match=cause):
            record(model, word_tokenizer(), PROMPTS, tmp_path / output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_records_are_of_plain_greedy_decoding_and_state_their_version(tmp_path):
    model = tiny_model("mixtral")
    record(model, word_tokenizer(), PROMPTS, tmp_path / "plain", decode_steps=30)
    model.generation_config.update(repetition_penalty=9.0, no_repeat_ngram_size=1)
    record(model, word_tokenizer(), PROMPTS, tmp_path / "other", decode_steps=30)
    first, *_ = plain = recorded(tmp_path / "plain")
    assert recorded(tmp_path / "other") == plain
    newer = first | {"ctx2lora_version": first["ctx2lora_version"] + 1}
    (tmp_path / "newer.json").write_text(json.dumps(newer))
    with pytest.raises(Ctx2LoraError, match="needs a newer"):
        Trace.load(tmp_path / "newer.json")


@pytest.mark.parametrize("name", ["trace", "trace.tar.gz", "empty"])
def test_a_stopped_recording_leaves_nothing_to_read(name, tmp_path):
    def progress(text):
        with pytest.raises(Ctx2LoraError, match=r"does not exist|found no routing"):
            Trace.load(tmp_path / name)
        if "request 3" in text:
            raise KeyboardInterrupt

    (tmp_path / "empty").mkdir()
    arguments = (tiny_model("mixtral"), word_tokenizer(), PROMPTS, tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        record(*arguments, decode_steps=1, batch_size=1, progress=progress)
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]
    record(*arguments, decode_steps=1)
    assert Trace.load(tmp_path / name).requests == 3


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "float32"), ({"dtype": "bfloat16"}, "bfloat16"), ({"quantize": "int4"}, "int4")],
)
def test_a_recording_keeps_the_size_of_an_expert(options, dtype, tmp_path):
    tiny_model("qwen3_moe", moe_intermediate_size=64).save_pretrained(tmp_path / "model")
    model = ctx2lora.MultiLoraModel.from_pretrained(tmp_path / "model", **options).model
    record(model, word_tokenizer(), ["w7 w8"], tmp_path / "trace", decode_steps=2)
    assert Trace.load(tmp_path / "trace").expert_size == (32, 64, 3, dtype)

    (file,) = (tmp_path / "trace").iterdir()
    fields, other = json.loads(file.read_text()), tmp_path / "trace" / "other.json"
    other.write_text(json.dumps(fields | {"expert_size": fields["expert_size"] | {"hidden": 8}}))
    mixed = Trace.load(tmp_path / "trace")
    assert (mixed.expert_size.hidden, "differ in the size" in mixed.notes[0]) == (0, True)
    other.write_text(json.dumps(fields | {"expert_size": {"hidden": -1}}))
    with pytest.raises(Ctx2LoraError, match="expert_size: hidden"):
        Trace.load(tmp_path / "trace")
