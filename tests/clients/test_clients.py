"""LangChain, lm-evaluation-harness and guidellm, against a server with a real model."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import lm_eval
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from lm_eval.tasks import TaskManager

import ctx2lora
from ctx2lora.bench.serving.server_process import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(ctx2lora.__file__).parent / "demo_adapters"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Türkiye": "Ankara"}


class Weather(pydantic.BaseModel):
    """Looks up the weather."""

    city: Annotated[str, pydantic.Field(max_length=20, description="Its name")]
    unit: Literal["celsius", "fahrenheit"] | None


@pytest.fixture(scope="module")
def url():
    with serving([MODEL, "--dtype=float32", f"--adapter-dir={ADAPTERS}"]) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture
def chat(url):
    return ChatOpenAI(
        base_url=f"{url}/v1", api_key="x", model="json", temperature=0, max_tokens=200
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(chat, method):
    schema, kind = (None, dict) if method == "json_mode" else (Weather, Weather)
    structured, question = chat.with_structured_output(schema, method=method), "Is Paris warm?"
    assert isinstance(answer := structured.invoke(question), kind)
    assert list(structured.stream(question))[-1] == answer


def test_langchains_round_of_tools(chat):
    history = [HumanMessage("What is the weather in Paris?")]
    forced = chat.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    history.append(forced.invoke(history))
    (call,) = history[-1].tool_calls
    assert Weather(**call["args"]).city
    first, *rest = forced.stream(history[:1])
    assert sum(rest, first).tool_calls[0]["args"] == call["args"]
    history.append(ToolMessage("Sunny", tool_call_id=call["id"]))
    assert chat.bind_tools([Weather], tool_choice="none").invoke(history, max_tokens=4).content


def test_lm_eval_scores_as_its_own_peft_back_end(url, tmp_path):
    rows = [
        {"text": f"The capital of {land} is", "cities": [*CAPITALS.values()], "city": city}
        for land, city in CAPITALS.items()
    ]
    (tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common |= {"doc_to_text": "text", "doc_to_target": "city"}
    until = {"until": ["."], "max_gen_toks": 8}
    kinds = {
        "multiple_choice": {"doc_to_choice": "cities"},
        "generate_until": {"generation_kwargs": until},
        "loglikelihood_rolling": {"doc_to_target": "text"},
    }

    def run(back_end, **arguments):
        tasks = [common | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()]
        manager = TaskManager(include_defaults=False)
        options = {"batch_size": 4, "device": "cpu", "bootstrap_iters": 0, "task_manager": manager}
        samples = lm_eval.simple_evaluate(back_end, arguments, tasks, **options)["samples"]
        choices, texts, wholes = (
            [r for each in samples[k] for r in each["filtered_resps"]] for k in kinds
        )
        return [score for score, _ in choices] + wholes, [is_best for _, is_best in choices], texts

    scores, *rest = run("local-completions", model="pirate", base_url=f"{url}/v1/completions")
    expected, *theirs = run("hf", pretrained=MODEL, peft=str(ADAPTERS / "pirate"), dtype="float32")
    assert (scores, rest) == (pytest.approx(expected, abs=1e-3), theirs)


def test_guidellm(url, tmp_path):
    options = {
        "backend": f"openai_http,target={url},model=verse",
        "profile": "concurrent,streams=2",
        "constraint": "max_requests,count=4",
        "data": "synthetic_text,prompt_tokens=20,output_tokens=6",
        "tokenizer": f"huggingface_auto,model={MODEL}",
    }
    arguments = [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "guidellm", "run", *arguments], cwd=tmp_path, check=True)
    requests = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"][0]["requests"]
    assert ([each["output_tokens"] for each in requests["successful"]], requests["errored"]) == (
        [6] * 4,
        [],
    )
