# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)
"""How each family of models marks its reasoning and its tool calls, as data.

The chat template in force decides which applies, since one type of model is trained on many
templates, and an adapter may bring its own. Patterns and fields are those of transformers'
response templates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reasoning:
    """A block that may begin an answer."""

    open: str
    close: str
    answer_header: str = ""  # what begins an answer that has no such block


@dataclass(frozen=True)
class Tags:
    """How to write arguments that are not JSON, for a grammar. Each newline is optional."""

    text: str  # one argument whose value is a string
    other: str  # and one whose value is JSON
    begin: str
    end: str
    separator: str = ""
    quote: str = ""  # around the strings in a list or an object, if that is not JSON


@dataclass(frozen=True)
class Calls:
    """One family's format for tool calls."""

    marks: Sequence[Sequence[str]]  # it applies if the template holds all the texts of one of these
    field: Mapping[str, Any]  # of a response template
    tags: Tags | None = None
    end_tokens: Sequence[str] = ()  # with which the model stops to wait for the results
    rewrites: Sequence[tuple[str, str]] = ()  # substitutions for what the parser cannot read
    is_unmarked: bool = False  # so only a declared name tells a call from an answer in JSON
    other_fields: Mapping[str, Any] | None = None  # if the usual reasoning and content will not do
    reasoning: Reasoning | None = None  # if the family writes it whatever its template shows


THINK = Reasoning("<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
# The first key that occurs in the chat template selects the format.
REASONING = {
    "<|channel|>": Reasoning(
        "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL
    ),
    "<|channel>": Reasoning("<|channel>thought\n", "<channel|>"),
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    "seed:think>": Reasoning("<seed:think>", "</seed:think>"),
    "<think>": THINK,
    "</think>": THINK,
}

# The opening pattern has the function's name, and the content is the arguments.
_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
_NAMED_JSON = {"content": "json", **_NAMED}


def _tagged(tag_pattern: str) -> dict[str, Any]:
    """Each pattern looks past its closing tag, so that a value may hold that tag's text."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": tag_pattern}, **_NAMED}


def _deepseek(name: str) -> str:
    return f"<｜tool▁{name}｜>"


_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_TO = r" to=functions\.(?P<name>[^\s<]+)"
_HARMONY_TYPE = r"(?: ?(?:<\|constrain\|>)? ?\w+)?<\|message\|>"
_GEMMA_QUOTE = '<|"|>'
_OUTSIDE_GEMMA_QUOTES = r'(?s:<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*+")(*SKIP)(*FAIL)|'
_DEEPSEEK_OPEN = rf"(?:{_deepseek('calls▁begin')}\s*)?{_deepseek('call▁begin')}"
_DEEPSEEK_CLOSE = rf"{_deepseek('call▁end')}(?:\s*{_deepseek('calls▁end')})?"
_DSML = '<｜DSML｜parameter name="{key}" string="%s">{value}</｜DSML｜parameter>\n'
_QWEN_TAG = "<parameter={key}>\n{value}\n</parameter>\n"
_GLM_TAG = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"

# The first format whose marks occur in the chat template applies.
CALLS = {
    "gpt-oss": Calls(
        marks=[["<|channel|>"]],
        field={
            "open_pattern": rf"{_HARMONY_START}(?:{_HARMONY_TO}<\|channel\|>\w+"
            rf"|<\|channel\|>\w+{_HARMONY_TO}){_HARMONY_TYPE}",
            "close": "<|call|>",
            **_NAMED_JSON,
        },
        end_tokens=["<|call|>"],
        other_fields={
            "reasoning": {
                "open_pattern": rf"{_HARMONY_START}<\|channel\|>analysis<\|message\|>",
                "close": "<|end|>",
            },
            "content": {
                "close_pattern": rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)"
                rf"{_HARMONY_TYPE}|<\|end\|>|<\|return\|>"
            },
        },
    ),
    "Gemma 4": Calls(
        marks=[["<|tool_call>"]],
        field={
            "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{<]+)(?=\{)",
            "close": "<tool_call|>",
            "content_args": {"string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
            **_NAMED_JSON,
        },
        tags=Tags(
            text='{key}:<|"|>{value}<|"|>',
            other="{key}:{value}",
            begin="{",
            end="}",
            separator=",",
            quote=_GEMMA_QUOTE,
        ),
        end_tokens=["<|tool_response>"],
        rewrites=[
            (_OUTSIDE_GEMMA_QUOTES + r'(?<=[{,]\s*)([^\s{}\[\],:<"][^{}\[\],:<"]*):', r'"\1":'),
            (_OUTSIDE_GEMMA_QUOTES + r"(?<=[:,\[]\s*)None\b", "null"),
        ],
    ),
    "DeepSeek V3.2 and V4": Calls(
        marks=[["｜DSML｜"]],
        field={
            "open_pattern": r'(?:<｜DSML｜\w+_calls>\s*)?<｜DSML｜invoke name="(?P<name>[^"]+)">',
            "close_pattern": r"</｜DSML｜invoke>(?:\s*</｜DSML｜\w+_calls>)?",
            **_tagged(
                r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">'
                r"(?P<value>.*?)</｜DSML｜parameter>(?=\s*(?:<｜DSML｜parameter |\Z))"
            ),
        },
        tags=Tags(text=_DSML % "true", other=_DSML % "false", begin="\n", end="</｜DSML｜invoke>"),
    ),
    "DeepSeek V3 and R1": Calls(
        marks=[[_deepseek("call▁begin"), "```"]],
        field={
            "open_pattern": rf"{_DEEPSEEK_OPEN}function{_deepseek('sep')}(?P<name>\S+)\n```json",
            "close_pattern": rf"```\s*{_DEEPSEEK_CLOSE}",
            **_NAMED_JSON,
        },
    ),
    "DeepSeek V3.1": Calls(
        marks=[[_deepseek("call▁begin")]],
        field={
            "open_pattern": rf"{_DEEPSEEK_OPEN}(?P<name>[^\s<]+){_deepseek('sep')}",
            "close_pattern": _DEEPSEEK_CLOSE,
            **_NAMED_JSON,
        },
    ),
    "GLM": Calls(
        marks=[["<tool_call>", "<arg_key>"]],
        field={
            "open_pattern": r"<tool_call>\s*(?P<name>[^\s<{]+)(?=[\s<])",
            "close": "</tool_call>",
            **_tagged(
                r"<arg_key>(?P<key>[^<]+)</arg_key>\s*"
                r"<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))"
            ),
        },
        tags=Tags(text=_GLM_TAG, other=_GLM_TAG, begin="\n", end="</tool_call>"),
        end_tokens=["<|observation|>"],
    ),
    "Qwen with tags": Calls(
        marks=[["<tool_call>", "<function="]],
        field={
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^\s>]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            **_tagged(
                r"<parameter=(?P<key>[^\n>]+)>\n?+(?P<value>.*?)\n?</parameter>"
                r"(?=\s*(?:<parameter=|\Z))"
            ),
        },
        tags=Tags(text=_QWEN_TAG, other=_QWEN_TAG, begin="\n", end="</function>"),
        reasoning=THINK,
    ),
    "Qwen with JSON, and Hermes": Calls(
        marks=[["<tool_call>"]],
        field={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        reasoning=THINK,
    ),
    "Mistral with [ARGS]": Calls(
        marks=[["[TOOL_CALLS]", "[ARGS]"]],
        field={
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]+)(?:\[CALL_ID\](?P<id>\w+))?"
            r"(?:\[ARGS\]|(?=\{))",
            **_NAMED_JSON,
        },
    ),
    "Mistral with a list": Calls(
        marks=[["[TOOL_CALLS]"]], field={"open": "[TOOL_CALLS]", "content": "json"}
    ),
    "Llama 3": Calls(
        marks=[
            ["<|python_tag|>"],
            ['"parameters"', "<|start_header_id|>"],
            ['"parameters"', "ipython"],
        ],
        field={
            "open_pattern": r'<\|python_tag\|>|\A[\s;]*(?=\{\s*"(?:name|type|parameters)")',
            "content": "json",
        },
        end_tokens=["<|eom_id|>"],
        is_unmarked=True,
    ),
}
