import gzip
import json
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from engine_traces import (
    ROUTING,
    SLOTS,
    as_records,
    prompt_chunks,
    route_lines,
    rows_of,
    sglang_response,
    token_rows,
    vllm_choice,
    vllm_response,
    write_config,
    write_dumps,
    write_lines,
    write_statistics,
)
from hypothesis import given, settings, strategies as st
from tiny_models import MOE_ARCHITECTURES
from traces import counts_of, shared_file, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Plan, Trace, plan
from ctx2lora.placement.models import read_model
from ctx2lora.placement.traces.formats import texts, token_tables

VLLM = [vllm_response(*each) for each in ROUTING]
SGLANG = [sglang_response(*each) for each in ROUTING]
NAMES = ("req_id", "phase", "token_idx", "layer", "topk_ids")
LOGGED = [dict(zip(NAMES, row, strict=True)) for row in token_rows()]
LISTED = [f'{r},{phase},{n},{layer},"{ids}"' for r, phase, n, layer, ids in token_rows()]
HEADER = "request,phase,token,layer,experts"
FILES = {
    "vllm.jsonl": VLLM,
    "vllm.txt": VLLM,
    "array.json": [json.dumps(VLLM, indent=1)],
    "batch.jsonl": [{"custom_id": "a", "response": {"body": each}, "error": None} for each in VLLM],
    "sglang.jsonl": SGLANG,
    "sglang batches.jsonl": [SGLANG[:2], SGLANG[2:]],
    "sglang openai.jsonl": [sglang_response(*each, is_openai=True) for each in ROUTING],
    "records.jsonl": as_records(),
    "route.csv": route_lines(),
    "route sorted by expert.csv": route_lines()[:43]
    + sorted(route_lines()[43:], key=lambda line: line.split(",")[5]),
    "logged.jsonl": [{"type": "meta", "top_k": 3}, *LOGGED],
    "lists.csv": [HEADER, *LISTED],
    "backwards.csv": [HEADER, *LISTED[::-1]],
    "no positions.tsv": ["Request ID\tPhase\tLayer\tExpert IDs"]
    + [f"r{r}\t{p}\tlayers.{layer}.mlp\t{np.array(ids)}" for r, p, _, layer, ids in token_rows()],
    "words.csv": ["request,phase,token_id,layer,expert_1,expert_2,expert_3"]
    + [f"{r},{p},{7 * n % 3},{at},{a}.0,{b},{c}" for r, p, n, at, (a, b, c) in token_rows()],
    "one choice a row.csv": ["request;phase;position;layer;expert"]
    + [f"{r};{p};{n};{layer};{e}" for r, p, n, layer, ids in token_rows() for e in ids],
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = write_archive(tmp_path_factory.mktemp("clean") / "a.tar", as_records())
    return Trace.load(path, experts=12)


def assert_same(trace, clean):
    assert (trace.layers, trace.model_layers, trace.top_k, trace.requests) == ((1, 2), 3, 3, 6)
    for phase in ("prefill", "decode"):
        np.testing.assert_array_equal(trace.counts(phase), counts_of(as_records(), phase))
    assert trace.request_hashes == clean.request_hashes


@pytest.mark.parametrize("name", FILES)
def test_each_text_gives_the_trace_of_the_records(name, clean, tmp_path):
    path = write_lines(tmp_path / name, FILES[name])
    assert_same(trace := Trace.load(path, experts=12, model_layers=3), clean)
    assert trace.notes == ()


@pytest.mark.parametrize("name", ["vllm.jsonl", "route.csv"])
def test_texts_may_be_packed_or_saved_on_windows(name, clean, tmp_path):
    text = write_lines(tmp_path / name, FILES[name]).read_text().replace("\n", "\r\n")
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    write_archive(tmp_path / "a.tar.gz", {name: text.encode("utf-8-sig")})
    for packed in ("a.gz", "a.tar.gz"):
        assert_same(trace := Trace.load(tmp_path / packed, experts=12), clean)
    np.testing.assert_array_equal(*(plan(t, 2, batch_size=4).layout for t in (trace, clean)))


def test_other_tables_in_a_folder_are_passed_over_aloud(clean, tmp_path):
    write_lines(tmp_path / "vllm.jsonl", VLLM)
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "a", "choices": ["b"]}] * 2)
    write_lines(tmp_path / "times.csv", ["layer,seconds", "0,1"])
    (tmp_path / "latin.csv").write_bytes(b"caf\xe9\n")
    assert_same(trace := Trace.load(tmp_path, experts=12), clean)
    (note,) = trace.notes
    assert all(name in note for name in ("prompts.jsonl", "times.csv", "latin.csv"))
    with pytest.raises(Ctx2LoraError, match=r"times\.csv: it has no column 'experts'"):
        Trace.load(tmp_path / "times.csv")


def test_responses_without_routing_are_counted(clean, tmp_path):
    aborted = [{"choices": [{"routed_experts": None}]}, {"meta_info": {"routed_experts": ""}}]
    failed = [{"error": {"code": 400}}, {"custom_id": "a", "response": None}]
    trace = Trace.load(write_lines(tmp_path / "a.jsonl", aborted + VLLM + failed), experts=12)
    assert_same(trace, clean)
    assert trace.notes[0].endswith(": 4.")
    with pytest.raises(Ctx2LoraError, match="--enable-return-routed-experts"):
        Trace.load(write_lines(tmp_path / "a.jsonl", aborted))


def phase_sizes(path, **options):
    trace = Trace.load(path, **options)
    return {phase: trace.counts(phase).sum() / 6 for phase in trace.phases}


def test_phases_count_from_the_end_when_leading_rows_were_dropped(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [vllm_response(*ROUTING[0], start=3)])
    assert phase_sizes(path) == {"prefill": 1, "decode": 9}
    write_lines(path, [sglang_response(*ROUTING[0], start=3)])
    assert phase_sizes(path, model_layers=3, top_k=3) == {"prefill": 1, "decode": 9}
    assert phase_sizes(path, model=write_config(tmp_path)) == {"prefill": 1, "decode": 9}
    for options, cause in (
        ({}, "--model-layers"),
        ({"model_layers": 3}, "give --top-k"),
        ({"model_layers": 3, "top_k": 2}, "check --model-layers and --top-k"),
        ({"model_layers": 1, "top_k": 9}, r"1 layers \(--model-layers\).*twice"),
    ):
        with pytest.raises(Ctx2LoraError, match=f"line 1: .*{cause}"):
            Trace.load(path, **options)


def test_several_choices_share_their_usage(tmp_path):
    def response(pairs, prompt_tokens, has_ids):
        made = [vllm_choice(rows_of(a, b)) for a, b in pairs]
        for choice, (_, output) in zip(made, pairs, strict=True):
            choice["token_ids"] = [0] * (len(output) + 1) if has_ids else None
        tokens = sum(len(output) + 1 for _, output in pairs)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
        return write_lines(tmp_path / "a.jsonl", [{"choices": made, "usage": usage}])

    assert phase_sizes(response(ROUTING[0:3:2], 4, False)) == {"prefill": 8, "decode": 18}
    assert phase_sizes(response(ROUTING[:2], 10, True)) == {"prefill": 10, "decode": 21}
    with pytest.raises(Ctx2LoraError, match="return_token_ids"):
        Trace.load(response(ROUTING[:2], 10, False))


@pytest.mark.parametrize(
    "by_rank",
    [[ROUTING], [ROUTING[:3], ROUTING[3:]], [ROUTING, ROUTING]],
    ids=["one rank", "data parallel", "tensor parallel"],
)
def test_per_token_dumps_give_the_requests_back(by_rank, clean, tmp_path):
    assert_same(Trace.load(write_dumps(tmp_path, by_rank)), clean)


def test_per_pass_dumps_are_summed_over_the_ranks(tmp_path):
    keys = ("rank", "forward_pass_id", "global_physical_count")
    trace = Trace.load(write_dumps(tmp_path, [ROUTING, ROUTING], keys))
    parts = [[ids for _, ids in runs] for runs in prompt_chunks(ROUTING)]
    parts += [[b[n : n + 1] for _, b in ROUTING] for n in range(12)]
    counts = np.zeros((len(parts), 3, 12))
    for step, ids in enumerate(map(np.concatenate, parts)):
        for (_, layer, _), expert in np.ndenumerate(ids):
            counts[step, layer + 1, expert] += 2
    assert (trace.layers, trace.request_hashes) == (
        (1, 2),
        Trace.from_counts(counts).request_hashes,
    )


def test_tensorrt_statistics_are_summed_over_the_ranks_and_mapped_from_slots(tmp_path):
    by_rank = np.random.default_rng(0).integers(0, 30, (2, 5, 3, 16)) * np.c_[[0, 1, 1]]
    folder, expected = write_statistics(tmp_path, by_rank), Trace.from_counts(by_rank.sum(0))
    for sources in ([folder], sorted(folder.iterdir())):
        trace = Trace.load(*sources)
        assert (trace.layers, trace.requests, trace.request_hashes) == (
            (1, 2),
            5,
            expected.request_hashes,
        )
    np.testing.assert_array_equal(plan(trace, 4).layout, plan(expected, 4).layout)
    with pytest.raises(Ctx2LoraError, match="--recorded-under"):
        Trace.load(folder, experts=12)
    mapped = Trace.load(folder, recorded_under=Plan(SLOTS[1:], 4, layers=[1, 2]))
    by_expert = [np.bincount(SLOTS[n], by_rank[:, :, n].sum((0, 1))) for n in (1, 2)]
    np.testing.assert_array_equal(mapped.counts(), by_expert)
    (folder / "rank0.safetensors").rename(folder / "rank2.safetensors")
    with pytest.raises(Ctx2LoraError, match=r"rank0\.safetensors is missing"):
        Trace.load(folder)


@pytest.mark.real_data
def test_the_published_route_csv():
    trace = Trace.load(shared_file("routing/qwen3-30b-a3b.route.csv"))
    assert (len(trace.layers), trace.experts, trace.top_k) == (48, 128, 6)
    assert [trace.counts(phase)[0].sum() for phase in ("prefill", "decode")] == [6, 128 * 6]
    assert trace.notes == ("Left out prompt tokens that lack a layer: 27.",)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["layer,expert", "0,1", "0,2"], "give --top-k"),
        (["layer,expert,count", "0,1,7"], "table of counts"),
        (["layer,experts", "0,1 2", "1,3"], "line 3: 1 experts, where the rows before have 2"),
        (["layer,experts", "0,1 x"], "line 2: the expert 'x'"),
        (["layer,experts", "0,1 2.5"], "line 2: the expert '2.5'"),
        (["layer,experts", "0,1,2"], "line 2: 3 cells under 2 columns"),
        (["layer,experts", "0,1 1"], "one expert twice"),
        (["phase,layer,experts", "warm,0,1"], "the phase 'warm'"),
        (["token,layer,expert", "0,0,1", "1,0,1", "1,1,2"], "line 2: .*0 choices in layer 1"),
        (["# n_layer=1", "layer,experts", "1,1 2"], "n_layer must be"),
        (["a,b", "1,2"], "no header with a column 'layer'"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(lines, cause, tmp_path):
    with pytest.raises(Ctx2LoraError, match=rf"a\.csv.*{cause}"):
        Trace.load(write_lines(tmp_path / "a.csv", lines))


def test_a_bare_table_takes_its_tokens_in_order_and_may_be_cut_short(tmp_path):
    lines = ["layer,expert", "0,1", "0,2", "1,3", "1,0", "0,2", "0,3", "1,1", "1,2", "0,1"]
    trace = Trace.load(write_lines(tmp_path / "a.csv", lines), top_k=2, experts=4)
    assert trace.sample["decode"][0].values.tolist() == [[[1, 2], [3, 0]], [[2, 3], [1, 2]]]
    assert "cut short: 1" in trace.notes[0]


def test_a_damaged_line_is_skipped_alone(clean, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ['{"choices": [{"rou', *VLLM])
    with pytest.raises(Ctx2LoraError, match="line 1: not JSON"):
        Trace.load(tmp_path)
    assert_same(Trace.load(path, skip_damaged=True, experts=12), clean)


@pytest.mark.parametrize("name", ["route.csv", "lists.csv", "words.csv", "one choice a row.csv"])
def test_a_table_is_the_same_in_small_parts(name, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(token_tables, "WAITING_ROWS", 25)
    assert_same(Trace.load(write_lines(tmp_path / name, FILES[name]), experts=12), clean)


def test_a_tables_memory_stays_flat(tmp_path, monkeypatch):
    monkeypatch.setattr(token_tables, "WAITING_ROWS", 2000)
    monkeypatch.setattr(token_tables, "WAITING_BYTES", 50_000)
    monkeypatch.setattr("ctx2lora.placement.traces.tally.SAMPLE_TOKENS", 500)
    peaks = []
    for copies in (10, 10, 100):
        lines = [f"{n}-{line}" for n in range(copies) for line in LISTED]
        path = write_lines(tmp_path / "a.csv", [HEADER, *lines])
        tracemalloc.start()
        trace = Trace.load(path, experts=12)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        np.testing.assert_array_equal(trace.counts(), copies * counts_of(as_records()))
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("indent", [None, 1])
def test_large_counts_are_parsed_step_by_step(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_LARGE_TEXT", 0)
    counts = np.random.default_rng(0).integers(1, 999, (3, 2, 4))
    text = json.dumps({"rank": 0, "logical_count": counts.tolist(), "rate": None}, indent=indent)
    assert (
        Trace.load(write_lines(tmp_path / "a.json", [text])).request_hashes
        == Trace.from_counts(counts).request_hashes
    )
    with pytest.raises(Ctx2LoraError, match="not JSON"):
        Trace.load(write_lines(tmp_path / "a.json", [text[:-1]]))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(FILES)), st.integers(0, 9999), st.text('0-9.,:[]{}"#\n nA', max_size=2))
def test_a_changed_text_is_read_or_named(tmp_path_factory, name, at, new):
    path = write_lines(tmp_path_factory.getbasetemp() / name, FILES[name][:60])
    text = path.read_text()
    path.write_text(text[: at % len(text)] + new + text[at % len(text) + 1 :])
    try:
        outcome = Trace.load(path, model_layers=1024 if "sglang" not in name else 3).requests > 0
    except Ctx2LoraError as error:
        outcome = name in str(error)
    assert outcome


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in MOE_ARCHITECTURES),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("deepseek_v3", {"first_k_dense_replace": 3}),
    ],
)
def test_a_config_gives_the_model_that_transformers_builds(family, changes, tmp_path):
    kind, options = MOE_ARCHITECTURES[family]
    config = kind.config_class(**options | changes | {"num_hidden_layers": 6})
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        layers = transformers.AutoModelForCausalLM.from_config(config).model.layers
    stacks = [[p for p in layer.parameters() if p.ndim == 3] for layer in layers]
    model = read_model(tmp_path)
    assert (model.layers, model.top_k) == (6, options["num_experts_per_tok"])
    assert model.moe_layers == tuple(n for n, own in enumerate(stacks) if own)
    size = model.experts * model.expert_size.weights
    assert sum(p.numel() for p in stacks[-1]) == size


def test_a_model_numbers_the_layers_or_is_refused(tmp_path):
    model = write_config(tmp_path)

    def load(rows, **options):
        counts = [[row] * 12 for row in rows]
        path = write_lines(tmp_path / "a.json", [{"logical_count": counts}])
        return Trace.load(path, model=model, **options)

    for rows in ([1, 2], [0, 1, 2], [0, 1, 2, 9]):  # the last has the MTP layer
        trace = load(rows)
        assert (trace.layers, trace.model_layers, trace.counts().sum()) == ((1, 2), 3, 36)
    assert "1 of the model's 2 MoE layers" in load([1], first_layer=2).notes[0]
    with pytest.raises(Ctx2LoraError, match="layer 0, and the model has none there"):
        load([1, 1, 1])
    with pytest.raises(Ctx2LoraError, match="the model has 12 experts, not 16"):
        load([1, 1], experts=16)
    with pytest.raises(Ctx2LoraError, match="no routed experts"):
        read_model(write_config(tmp_path, n_routed_experts=None))
    with pytest.raises(Ctx2LoraError, match="GGUF file; name the original model"):
        read_model(tmp_path / "model.gguf")
