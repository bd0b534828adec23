"""The public surface of the installed ctx2lora, as plain data."""

import dataclasses
import inspect
import json
import os
import re
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest import mock

import typer.main

from ctx2lora.bench.serving.server_process import serving
from ctx2lora.cli import app, main

MANUAL = Path(__file__).parents[2] / "docs" / "api.md"
PACKAGES = ("ctx2lora", "ctx2lora.placement", "ctx2lora_kernels")
PUBLIC_CONSTRUCTORS = ("MultiLoraModel", "Plan", "LoraWeights", "Engine")

# They run in a copy of a release's stored files.
JSON_COMMANDS = [
    "generate model --adapter a=adapter --prompt w5 --max-new-tokens 2",
    "doctor",
    "adapters inspect adapter --model model",
    "experts report trace.tar.gz --gpus 4 --batch-size 4",
    "experts plan trace.tar.gz --gpus 4 --batch-size 4 -o new-plan.json",
    "experts score trace.tar.gz --plan plan.json --plan eplb --gpus 4 --batch-size 4",
    "experts replay trace.tar.gz --plan one-gpu.json --batch-size 4 --batches 1 --hidden 16"
    " --intermediate 16",
    "doc internalize hypernetwork document.txt --model model -o internalized",
    "doc eval hypernetwork data.jsonl --model model --max-new-tokens 2",
    "doc stats data.jsonl --tokenizer model",
    "doc distill model document.txt -o new-distilled --steps 1 --questions 1",
    # Every benchmark prints one of these two records.
    "bench model model --adapters 1 --rank 2 --batch 1x3 --rounds 1",
    "bench adapters model --loads 2 --rounds 1",
]

ANSWER = {"model": "a", "max_tokens": 2, "temperature": 0, "top_p": 1, "seed": 1, "stop": ["?"]}
ANSWER |= {"user": "someone", "ignore_eos": True, "return_token_ids": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CHAT = ANSWER | {"messages": [{"role": "user", "content": "w5"}], "max_completion_tokens": 2}
REQUESTS = {
    "health": ("/health", None),
    "models": ("/v1/models", None),
    "model": ("/v1/models/a", None),
    "completion": ("/v1/completions", ANSWER | {"prompt": "w5"}),
    "streamed completion": ("/v1/completions", ANSWER | STREAM | {"prompt": [5]}),
    "chat": ("/v1/chat/completions", CHAT),
    "streamed chat": ("/v1/chat/completions", CHAT | STREAM),
    "logprobs": ("/v1/completions", ANSWER | {"prompt": "w5 w6", "logprobs": 0, "echo": True}),
    "chat with logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1}),
    "tokenize": ("/tokenize", {"model": "a", "prompt": "w5", "return_token_strs": True}),
    "detokenize": ("/detokenize", {"model": "a", "tokens": [5]}),
    "tokenizer": ("/tokenizer_info", None),
    "unknown model": ("/v1/completions", {"model": "?", "prompt": "w5"}),
    "too long": ("/v1/completions", ANSWER | {"prompt": "w5", "max_tokens": 10**6}),
    "load": (
        "/v1/load_lora_adapter",
        {"lora_name": "b", "lora_path": "adapter", "load_inplace": True},
    ),
    "unload": ("/v1/unload_lora_adapter", {"lora_name": "b"}),
    "reset": ("/reset_prefix_cache", {}),
    "document": ("/v1/documents", {"name": "c", "text": "w30 w31", "load_inplace": True}),
}


def python_names():
    """The parameters of each public function and method, and None for any other public name."""
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            has_parameters = inspect.isfunction(value) or name in PUBLIC_CONSTRUCTORS
            found[path] = _parameters(value) if has_parameters else None
            if inspect.isclass(value):
                found |= {f"{path}.{member}": each for member, each in _members(value).items()}
    return found


def _members(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    shown = _shown_with(kind.__name__)
    members = {name: getattr(kind, name, None) for name in [*vars(kind), *fields] if name in shown}
    return {
        name: _parameters(member) if inspect.isroutine(member) else None
        for name, member in members.items()
    }


def _shown_with(class_name):
    """The words in the manual's sections on a class. A member is public only if it is among them.

    A word of the prose does not count, nor does a keyword of a method.
    """
    sections = re.split(r"^#+ ", MANUAL.read_text(encoding="utf-8"), flags=re.MULTILINE)
    # A class is described under a heading, in a row of a table, or as a function's result.
    text = "".join(each for each in sections if re.search(rf"(^|\| |\| A )`{class_name}\b", each))
    members = re.findall(r"(?<=[`.])\w+", text)
    arguments = "".join(re.findall(rf"`{class_name}\((.*?)\)`", text))
    # The manual shows a module's `forward` as a call of it.
    return {*members, *re.findall(r"\w+", arguments), "forward"}


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]


def command_flags(command=None, path="ctx2lora"):
    """Each command's arguments and options, as `python_names` gives parameters."""
    command = command or typer.main.get_command(app)
    if hasattr(command, "commands"):
        parts = (command_flags(each, f"{path} {name}") for name, each in command.commands.items())
        return {name: flags for part in parts for name, flags in part.items()}
    return {path: list(map(_flag, command.params))}


def _flag(parameter):
    is_option = parameter.opts[0].startswith("-")
    name = "/".join([*parameter.opts, *parameter.secondary_opts, *filter(None, [parameter.envvar])])
    name += "..." if parameter.multiple or parameter.nargs < 0 else ""
    default = "" if parameter.required else f"={parameter.default}"
    return f"{'KEYWORD_ONLY' if is_option else 'POSITIONAL_ONLY'} {name}{default}"


def key_paths(value, path=""):
    if isinstance(value, list):
        return set().union(*(key_paths(each, f"{path}[]") for each in value)) or {path}
    if isinstance(value, dict):
        return set().union(*(key_paths(v, f"{path}.{k}") for k, v in value.items())) or {path}
    return {path}


def json_keys(command):
    # What torchrun would set for one rank.
    ranks = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with redirect_stdout(StringIO()) as out, mock.patch.dict(os.environ, ranks):
        assert main([*command.split(), "--json"]) == 0
    return sorted(key_paths(json.loads(out.getvalue())))


def routes():
    """The status and the keys of each answer, and the names of the metrics."""
    options = ["--adapter=a=adapter", "--adapter-root=.", "--hypernetwork=hypernetwork"]
    with serving(["model", *options]) as server:
        found = {name: _answer(*server.call(*request)) for name, request in REQUESTS.items()}
        lines = server.call("/metrics")[1].splitlines()
    return found | {"metrics": [each for each in lines if each.startswith("# TYPE ctx2lora_")]}


def _answer(status, body):
    if isinstance(body, str) and body.startswith("data: "):
        body = [json.loads(line[6:]) for line in body.splitlines() if "{" in line]
    if isinstance(body, str):
        return [status, body]
    codes = [body["error"][key] for key in ("type", "param", "code")] if "error" in body else []
    return [status, *codes, *sorted(key_paths(body))]
