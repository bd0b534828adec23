"""How llama.cpp cuts a text into words before byte-level BPE, by `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it has left
    takes_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # the default, for a file that does not say


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_FALCON_SIGNS = r"\p{P}$+<=>^~|"
_BLOOM = " ?[^\\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, in which a word is a run of letters."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    """GPT-4o's pattern, in which a capital after a small letter begins a new word.

    llama.cpp knows the case of ASCII letters only, and takes any other letter to be both.
    """
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Rule(
        (_by_letters(_DIGITS),), takes_whole_words=True, adds_bos=True
    ),
    "glm4 glm5": Rule((_by_letters(_DIGITS),), takes_whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Rule((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open "
    "grok-2": Rule((_by_letters(_DIGIT),)),
    "qwen35": Rule((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Rule((_by_case(_DIGIT),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Rule((_by_case(_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "refact smollm starcoder command-r codeshell exaone minerva-7b mellum2": Rule((_DIGIT, _GPT2)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Rule(
        (_GPT2,)
    ),
    "bloom poro-chat gpt3-finnish": Rule((_BLOOM,)),
    "viking": Rule((_BLOOM, _DIGIT)),
    "falcon": Rule((f"[{_FALCON_SIGNS}`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Rule(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+", _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Rule(
        (
            _DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "default": Rule((f"[{_FALCON_SIGNS}]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}
