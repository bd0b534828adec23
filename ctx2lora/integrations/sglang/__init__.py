"""The entry point that SGLang calls in each of its processes."""

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.integrations.activation import activate


def register() -> None:
    try:
        activate("sglang", "1.0")
    except Ctx2LoraError as error:
        # SGLang would only log any other exception, and go on without the plug-in.
        raise SystemExit(str(error)) from error
