"""The requests that we take, and OpenAI's error bodies."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ctx2lora.adapters.mixture import MAX_PARTS
from ctx2lora.engine.params import MAX_CHOICES, MAX_LOGPROBS
from ctx2lora.serve.api import ignored_fields

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_ANSWERS, MAX_TOKEN_IDS, MAX_TOOLS = 256, 1024, 128  # in one request

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
Model = str | Annotated[dict[ShortText, float], Field(min_length=1, max_length=MAX_PARTS)]
Count = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,12}$")]
_UNION_ARMS = ("str", "constrained-str", "NamedTool")  # which pydantic puts into an error's path
Body = TypeVar("Body", bound=BaseModel)
Item = TypeVar("Item")
# Otherwise pydantic would describe each of half a million wrong items.
Items = Annotated[list[Item], Field(fail_fast=True)]
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self, message: str) -> dict[str, Any]:
        """`message` is this error's text, with what a client may not see taken out."""
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = kinds.get(self.status, usual)
        return {
            "error": {"message": message, "type": kind, "param": self._param, "code": self._code}
        }


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    IGNORED: ClassVar[ignored_fields.IgnoredValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_fields(cls, fields: Any) -> Any:
        """Clients send null, or a default, for what they leave unset."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value not in cls.IGNORED.get(name, ())
        }


class StreamOptions(_Strict):
    IGNORED = ignored_fields.STREAM_OPTIONS
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = True  # it always is


class ResponseFormat(_Strict):
    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _Generation(_Strict):
    """The fields that both routes share. The engine checks the ranges that are not given here."""

    model: Model
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[dict[TokenId, float], Field(max_length=MAX_TOKEN_IDS)] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # only names the caller
    # The rest are vLLM's.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: Count = 0
    stop_token_ids: Annotated[Items[Count], Field(max_length=MAX_TOKEN_IDS)] = []
    ignore_eos: bool = False
    structured_outputs: dict[str, Any] = {}
    add_special_tokens: bool | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def choices(self) -> int:
        return self.n


class CompletionBody(_Generation):
    IGNORED = ignored_fields.COMPLETION
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def choices(self) -> int:
        if (count := self.n * len(self.prompts())) > MAX_ANSWERS:
            message = f"the prompts times n are {count}, over the limit of {MAX_ANSWERS}"
            raise ApiError(400, message, "prompt")
        return count


class TextPart(_Strict):
    IGNORED = ignored_fields.TEXT_PART
    type: Literal["text"]
    text: str


class FunctionCall(_Strict):
    IGNORED = ignored_fields.TOOL_CALL
    name: str
    arguments: str = "{}"


class ToolCall(_Strict):
    IGNORED = ignored_fields.TOOL_CALL
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Strict):
    IGNORED = ignored_fields.MESSAGE
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    name: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if "content" not in self.model_fields_set and not any(
            (self.tool_calls, self.reasoning, self.reasoning_content)
        ):
            raise ValueError("content is missing")
        return self

    @property
    def text(self) -> str:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return "\n".join(parts)

    @property
    def thoughts(self) -> str:
        return self.reasoning or self.reasoning_content


class FunctionDefinition(_Strict):
    name: ShortText
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: FunctionDefinition


class NamedTool(Tool):
    """A tool that `tool_choice` names."""


class Templated(_Strict):
    """What a chat template gets beside the messages."""

    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Items[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    def tools_as_sent(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_unset=True) for tool in self.tools]

    def functions_by_name(self) -> dict[str, dict[str, Any]]:
        functions = {tool.function.name: tool.function.model_dump() for tool in self.tools}
        if len(functions) < len(self.tools):
            raise ApiError(400, "two tools have the same name", "tools")
        return functions

    def template_options(self) -> dict[str, Any]:
        fields = {
            "tools": self.tools_as_sent() or None,
            "documents": self.documents or None,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message or None,
            "reasoning_effort": self.reasoning_effort,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        # Many templates know no degrees of effort, and have only this switch.
        switch = (
            {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        )
        return switch | self.chat_template_kwargs | given


class ChatBody(_Generation, Templated):
    IGNORED = ignored_fields.CHAT
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True


GenerationBody = CompletionBody | ChatBody


class Tokenize(Templated):
    model: Model | None = None
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(_Strict):
    model: Model | None = None
    tokens: Items[int]


class LoadAdapter(_Strict):
    IGNORED = ignored_fields.LOAD_ADAPTER
    lora_name: ShortText
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadAdapter(_Strict):
    IGNORED = ignored_fields.UNLOAD_ADAPTER
    lora_name: ShortText


class PostDocument(_Strict):
    name: ShortText
    text: str
    load_inplace: bool = False


def has_more_containers(data: bytes | bytearray, limit: int) -> bool:
    """Whether a JSON text has more objects and lists than that."""

    def brackets(text: bytes | bytearray) -> int:
        return text.count(b"{") + text.count(b"[")

    return brackets(data) > limit and brackets(_JSON_STRING.sub(b"", data)) > limit


def parse(kind: type[Body], data: bytes) -> Body:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        # Of the ways in which a union fails, the one that got furthest says the most.
        errors = error.errors(include_url=False, include_context=False, include_input=False)
        same = (each for each in errors if each["loc"][:1] == errors[0]["loc"][:1])
        worst = max(same, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
        names = [str(part) for part in worst["loc"] if isinstance(part, int) or "[" not in part]
        param = ".".join(name for name in names if name not in _UNION_ARMS)[:200]
        if worst["type"] == "extra_forbidden":
            raise ApiError(
                400, f"{param} is not supported", param, "unsupported_parameter"
            ) from None
        raise ApiError(400, f"{param or 'the body'}: {worst['msg']}", param or None) from None


def model_name(model: Model | None) -> str:
    if isinstance(model, dict):
        return " + ".join(f"{weight:g}*{name}" for name, weight in model.items())
    return model or ""


def no_such_model(name: str, param: str = "model") -> ApiError:
    return ApiError(404, f"the model {name[:256]!r} does not exist", param, "model_not_found")
