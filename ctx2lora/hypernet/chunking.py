"""From a document to chunks of tokens, each of which looks like a whole chat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError

_MARK = "\ue000"  # of private use, so no template holds it


class Template(NamedTuple):
    """An empty system turn, the document as the user's turn, and the generation prompt."""

    before: str
    after: str
    # What is added where a chunk is cut off. They need not be the tokens of the two texts.
    prefix: Sequence[int]
    suffix: Sequence[int]


# The authors replace these families' templates, one of which takes no system turn. Each is keyed by
# its first token and that token's id, which tell that a tokenizer is of the family.
_AUTHORS = {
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


def template_of(tokenizer: Any) -> Template:
    for (token, token_id), template in _AUTHORS.items():
        if tokenizer.convert_tokens_to_ids(token) == token_id:
            return template
    before, after = tokenizer.bos_token or "", ""
    if tokenizer.chat_template is not None:
        turns = [{"role": "system", "content": ""}, {"role": "user", "content": _MARK}]
        try:
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except Exception:  # a template refuses a system turn by raising what it likes
            text = tokenizer.apply_chat_template(
                turns[1:], add_generation_prompt=True, tokenize=False
            )
        before, _, after = text.partition(_MARK)
    return Template(before, after, token_ids(tokenizer, before), token_ids(tokenizer, after))


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def chunks_of(text: str, tokenizer: Any, template: Template, limit: int) -> list[list[int]]:
    """As few equal pieces as keep each within `limit` tokens, before prefix and suffix."""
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
