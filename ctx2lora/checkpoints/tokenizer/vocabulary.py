"""A GGUF file's tokens, and what each of them is to llama.cpp."""

from enum import IntEnum
from pathlib import Path
from typing import Any

from ctx2lora.errors import Ctx2LoraError

_PREFIX = "tokenizer.ggml."

# Many files name only the base model's end token, so llama.cpp also knows these by their text.
_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
}
# The texts by which llama.cpp finds the fill-in-the-middle tokens, in a file that does not name
# them.
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# gpt-oss marks the parts of an answer with these, so a reader of the answer must see them.
_SHOWN = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # found whole in a prompt, and left out of an answer
    USER_DEFINED = 4  # found whole in a prompt, and shown in an answer
    UNUSED = 5  # pads the embedding, and spells nothing
    BYTE = 6


class Vocabulary:
    """`tokens` is empty for a file that has no tokenizer."""

    def __init__(self, path: Path) -> None:
        from ctx2lora.io.gguf_header import read_header  # `make gpu-check` runs without gguf

        self.metadata = read_header(path).fields
        self.model: str = self.get("model", "none")
        listed = [] if self.model in ("none", "no_vocab") else self.get("tokens", [])
        self.tokens: list[str] = [token or f"[EMPTY_{n}]" for n, token in enumerate(listed)]
        self.ids = {token: number for number, token in enumerate(self.tokens)}
        self.kinds: list[int] = self.per_token("token_type", Kind.NORMAL)
        self._found: dict[str, int] = {}
        self.end_tokens = self._recognise_by_text()

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(_PREFIX + key, default)

    def per_token(self, key: str, default: Any) -> list[Any]:
        values = self.get(key, [default] * len(self.tokens))
        if len(values) < len(self.tokens):
            raise Ctx2LoraError(
                f"{_PREFIX}{key} has {len(values)} entries for {len(self.tokens)} tokens"
            )
        return list(values[: len(self.tokens)])

    def special_id(self, role: str) -> int | None:
        """`role` is as in `tokenizer.ggml.bos_token_id`. An id out of range counts as absent."""
        candidates = (
            self.get(f"{_OLDER_ROLES.get(role, role)}_token_id"),
            self.get(f"{role}_token_id"),
            self._found.get(role),
            _DEFAULT_IDS.get(self.model, {}).get(role),
        )
        return next((n for n in candidates if n is not None and 0 <= n < len(self.tokens)), None)

    def _recognise_by_text(self) -> list[int]:
        """Corrects `kinds` as llama.cpp does, and gives the end tokens, the named ones first."""
        for role, texts in _INFILL.items():
            present = [self.ids[text] for text in texts.split() if text in self.ids]
            if present and self.special_id(role) is None:
                self._found[role] = present[0]
                self.kinds[present[0]] = Kind.CONTROL
        ends = _ENDS & self.ids.keys()
        kinds = dict.fromkeys(ends, Kind.CONTROL)
        kinds |= dict.fromkeys(_SHOWN & self.ids.keys(), Kind.USER_DEFINED)
        # Where other tokens end the turn, this one ends only a part of it.
        if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
            kinds |= dict.fromkeys(ends & {"<|end|>"}, Kind.USER_DEFINED)
        if "<|tool_response>" in ends:  # Gemma 4, for which </s> is an HTML tag
            kinds |= dict.fromkeys(ends & {"</s>"}, Kind.NORMAL)
        for text, kind in kinds.items():
            self.kinds[self.ids[text]] = kind
        named = [n for n in map(self.special_id, _ENDING_ROLES) if n is not None]
        no_ends = {self.ids[text] for text in ends if kinds[text] != Kind.CONTROL}
        ordered = dict.fromkeys([*named, *sorted(self.ids[text] for text in ends)])
        return [number for number in ordered if number not in no_ends]


def generation_settings(path: Path, config: Any) -> dict[str, Any]:
    """What a checkpoint would have in generation_config.json. The config's end tokens are kept."""
    vocabulary, named = Vocabulary(path), getattr(config.get_text_config(), "eos_token_id", None)
    listed = [*(named if isinstance(named, list | tuple) else [named]), *vocabulary.end_tokens]
    ends = [token for token in dict.fromkeys(listed) if token is not None]
    return {
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "suppress_tokens": vocabulary.get("suppress_tokens"),
    }
