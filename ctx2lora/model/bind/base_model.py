"""What an adapter's config says about the model that it was trained on."""

import logging
import os
import re
from functools import lru_cache
from typing import Any

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.errors import brief
from ctx2lora.io.locations import is_gguf, is_hub_id

logger = logging.getLogger("ctx2lora")

# By PEFT's task_type: how the names of the model classes with that head end.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
# Parts of a repository's name that say who packed the weights, or how, and not which they are.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])(meta|hf|unsloth|bnb|gptq|awq|gguf|mlx|marlin|quantized|dynamic|sharded"
    r"|safetensors|\d+-?bits?|(int|n[fv]|nvfp|mxfp|fp|bf|f)\d+|w\d+a\d+|g\d+|\d+g"
    r"|i?q\d(_[a-z0-9]+)*)(?![a-z0-9])"
)


def auto_class_for(config: LoraConfig) -> str | None:
    """The class of transformers that has the adapter's head, if it is a classifier's adapter."""
    head = _HEADS.get(str(config.fields.get("task_type")))
    return head and f"AutoModel{head}"


def mismatch_hint(config: LoraConfig, model: Any) -> str:
    """The end of a message about a tensor that does not fit."""
    auto, model_class = auto_class_for(config), type(model).__name__
    if auto and auto.removeprefix("AutoModel") not in model_class:
        return (
            f"; this is a classifier's adapter, and the model is a {model_class}. Load "
            f"the model with {auto} and its num_labels, and give that to MultiLoraModel"
        )
    base = config.fields.get("base_model_name_or_path")
    return f"; it needs the model that it was trained on{f', {brief(base)}' if base else ''}"


def note_other_model(config: LoraConfig, model: Any) -> None:
    """Warns if the adapter names another base model. People do use adapters on fine-tunes."""
    theirs = _hub_id(config.fields.get("base_model_name_or_path"))
    ours = _hub_id(getattr(model, "name_or_path", None))
    if theirs and ours and _stem(theirs) != _stem(ours):
        _log_once(theirs, ours)


def _hub_id(name: object) -> str | None:
    """The hub id that a name stands for. A folder has one only if it is in the hub's cache."""
    if not isinstance(name, str):
        return None
    if snapshot := _SNAPSHOT.search(name):
        name = "/".join(snapshot.groups())
    elif os.path.exists(name):
        return None
    elif is_gguf(name):
        name = name.rpartition("/")[0]
    return name if is_hub_id(name) else None


def _stem(hub_id: str) -> str:
    """The part of a hub id that a model shares with its mirrors and quantised copies."""
    return re.sub(r"[^a-z0-9]", "", _PACKAGING.sub("", hub_id.rpartition("/")[2].lower()))


@lru_cache(256)
def _log_once(theirs: str, ours: str) -> None:
    logger.warning(
        "an adapter that was trained on %s is being loaded onto %s; its shapes fit, but its "
        "answers may be poor if these are different models",
        theirs,
        ours,
    )
