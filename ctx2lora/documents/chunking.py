"""From a document to chunks of tokens, each of which looks like a whole chat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctx2lora.checkpoints.generation_config import templated
from ctx2lora.errors import Ctx2LoraError

_MARK = "\ue000"  # a private-use character, which no template holds
_MARKED = [{"role": "user", "content": _MARK}]
_EMPTY_SYSTEM_TURN = (
    "{% if messages[0]['role'] != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': ''}] + messages | list %}{% endif %}\n"
)


class Template(NamedTuple):
    """An empty system turn, the document as the user's turn, and the generation prompt."""

    before: str
    after: str
    # The tokens that are added where a chunk is cut off. They may differ from the two texts'
    # tokens.
    prefix: Sequence[int]
    suffix: Sequence[int]


# Doc-to-LoRA's authors at Sakana AI replace the chat templates of Gemma, Qwen and Mistral. Each is
# keyed by a token and its id, by which we recognise the family's tokenizer.
_SAKANA_TEMPLATES = {
    ("<start_of_turn>", 106): Template(
        "<bos><start_of_turn>user\n\n\n",
        "<end_of_turn>\n<start_of_turn>model\n",
        (2, 106, 1645, 110),
        (107, 108, 106, 2516, 108),
    ),
    ("<|im_start|>", 151644): Template(
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
        (151644, 8948, 198, 151645, 198, 151644, 872, 198),
        (151645, 198, 151644, 77091, 198),
    ),
    ("INST", 16289): Template(
        "<s> [INST] \n\n",
        " [/INST] ",
        (1, 733, 16289, 28793, 28705, 13, 13),
        (733, 28748, 16289, 28793),
    ),
}


def _chat(start: str, user: tuple[str, str], answer: tuple[str, str]) -> str:
    """A template in which the system's text is the first paragraph of the first turn."""
    return (
        f"{{{{ {start!r} }}}}{{% for turn in messages[1:] %}}"
        f"{{% set around = {answer!r} if turn['role'] == 'assistant' else {user!r} %}}"
        "{{ around[0] + (messages[0]['content'] + '\\n\\n' if loop.first else '') }}"
        "{{ turn['content'] | trim + around[1] }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {answer[0]!r} }}}}{{% endif %}}"
    )


# Their templates for whole chats, which begin with a system turn.
_SAKANA_CHATS = {
    "<start_of_turn>": _chat(
        "<bos>",
        ("<start_of_turn>user\n", "<end_of_turn>\n"),
        ("<start_of_turn>model\n", "<end_of_turn>\n"),
    ),
    "<|im_start|>": (
        "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\\n' }}"
        "{{ turn['content'] + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "INST": _chat("<s>", (" [INST] ", " [/INST] "), ("", "</s>")),
}


def document_template(tokenizer: Any) -> Template:
    if (family := _find_family(tokenizer)) is not None:
        return _SAKANA_TEMPLATES[family]
    before, after = tokenizer.bos_token or "", ""
    if tokenizer.chat_template is not None:
        chat = templated(tokenizer, _MARKED, question_template(tokenizer))
        before, _, after = chat.partition(_MARK)
    return Template(before, after, token_ids(tokenizer, before), token_ids(tokenizer, after))


def question_template(tokenizer: Any) -> str | None:
    """A chat template that adds an empty system turn if none is given, as Doc-to-LoRA does."""
    stock = tokenizer.get_chat_template() if tokenizer.chat_template is not None else None
    if (family := _find_family(tokenizer)) is not None:
        return _EMPTY_SYSTEM_TURN + _SAKANA_CHATS[family[0]]
    if stock is None:
        return None
    try:
        templated(tokenizer, _MARKED, _EMPTY_SYSTEM_TURN + stock)
    except Exception:  # a template may refuse a system turn with any exception
        return str(stock)
    return _EMPTY_SYSTEM_TURN + str(stock)


def _find_family(tokenizer: Any) -> tuple[str, int] | None:
    fitting = (
        key for key in _SAKANA_TEMPLATES if tokenizer.convert_tokens_to_ids(key[0]) == key[1]
    )
    return next(fitting, None)


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def split_into_chunks(text: str, tokenizer: Any, template: Template, limit: int) -> list[list[int]]:
    """The fewest equal chunks of at most `limit` tokens, not counting prefix and suffix."""
    if not text.strip():
        raise Ctx2LoraError("the document is empty")
    ids = token_ids(tokenizer, template.before + text.strip() + template.after)
    size = -(-len(ids) // -(-len(ids) // limit))
    return [
        [
            *(template.prefix if start else ()),
            *ids[start : start + size],
            *(template.suffix if start + size < len(ids) else ()),
        ]
        for start in range(0, len(ids), size)
    ]
