"""The requests that we take, and OpenAI's error bodies."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ctx2lora.serve import neutral

MAX_STOPS, MAX_STOP_LENGTH = 16, 256

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Body = TypeVar("Body", bound=BaseModel)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    NEUTRAL: ClassVar[neutral.Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_empty_wishes(cls, fields: Any) -> Any:
        """Clients send null, or a default, for what they leave unset."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value not in cls.NEUTRAL.get(name, ())
        }


class StreamOptions(_Strict):
    NEUTRAL = neutral.STREAM_OPTIONS
    include_usage: bool = False


class Generation(_Strict):
    model: str
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # only names the caller
    ignore_eos: bool = False  # these two are vLLM's
    return_token_ids: bool = False


class Completion(Generation):
    NEUTRAL = neutral.COMPLETION
    prompt: str | list[int] | list[str] | list[list[int]]


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    NEUTRAL = neutral.MESSAGE
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def as_turn(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {"role": self.role.replace("developer", "system"), "content": "\n".join(parts)}


class Chat(Generation):
    NEUTRAL = neutral.CHAT
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None


class LoadAdapter(_Strict):
    NEUTRAL = neutral.LOAD_ADAPTER
    lora_name: Name
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadAdapter(_Strict):
    NEUTRAL = neutral.UNLOAD_ADAPTER
    lora_name: Name


class PostDocument(_Strict):
    name: Name
    text: str
    load_inplace: bool = False


def parse(kind: type[Body], data: bytes) -> Body:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        # Of the ways in which a union fails, the one that got furthest says the most.
        first = error.errors()[0]
        same = (each for each in error.errors() if each["loc"][:1] == first["loc"][:1])
        worst = max(same, key=lambda each: len(each["loc"]))
        names = [str(part) for part in worst["loc"] if isinstance(part, int) or "[" not in part]
        param = ".".join(name for name in names if name not in ("str", "constrained-str"))[:200]
        if worst["type"] == "extra_forbidden":
            raise ApiError(
                400, f"{param} is not supported", param, "unsupported_parameter"
            ) from None
        raise ApiError(400, f"{param or 'the body'}: {worst['msg']}", param or None) from None


def no_such_model(name: str, param: str = "model") -> ApiError:
    return ApiError(404, f"the model {name[:256]!r} does not exist", param, "model_not_found")
