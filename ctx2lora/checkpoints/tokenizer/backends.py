"""A `tokenizers.Tokenizer` for each value of `tokenizer.ggml.model`, with llama.cpp's results."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ctx2lora.checkpoints.tokenizer.pre_tokenizers import RULES, Rule
from ctx2lora.checkpoints.tokenizer.scored_merges import (
    LeftmostFirst,
    Merge,
    derive_merges,
    has_harmful_ties,
)
from ctx2lora.checkpoints.tokenizer.vocabulary import Kind, Vocabulary
from ctx2lora.errors import Ctx2LoraError

_SPACE = "▁"
# An unused token must be special, so that grammars and answers leave it out. But its name in a
# prompt must be read as plain text, so the name gets this noncharacter in front.
_UNUSED_MARK = "\uffff"
_FOUND_WHOLE = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
_RAW_BYTE = re.compile(r"[\udc80-\udcff]")  # as the header's reader escapes it
_BYTE_LETTERS: dict[int, str] = bytes_to_unicode()


class Backend(NamedTuple):
    tokenizer: Tokenizer
    adds_bos: bool = False
    adds_eos: bool = False
    cutter: LeftmostFirst | None = None  # splits the text if the merges would not be exact
    refusal: str | None = None  # why it cannot encode text, if it cannot


def build_backend(vocabulary: Vocabulary) -> Backend:
    if vocabulary.model not in _BUILDERS:
        raise Ctx2LoraError(f"its tokenizer's model, {vocabulary.model!r}, is not supported")
    if len(vocabulary.ids) < len(vocabulary.tokens):
        twice = next(t for n, t in enumerate(vocabulary.tokens) if vocabulary.ids[t] != n)
        raise Ctx2LoraError(f"its vocabulary has the token {twice!r} twice")
    if broken := next(filter(_RAW_BYTE.search, vocabulary.tokens), None):
        raise Ctx2LoraError(f"token {vocabulary.ids[broken]} of its vocabulary is not UTF-8")
    if vocabulary.model in ("gpt2", "gemma4") and vocabulary.get("merges") is None:
        raise Ctx2LoraError("tokenizer.ggml.merges is missing")
    if vocabulary.model == "gpt2" and vocabulary.get("metaspace.prepend_scheme") == "first":
        raise Ctx2LoraError("tokenizer.ggml.metaspace.prepend_scheme is not supported")
    backend = _BUILDERS[vocabulary.model](vocabulary)
    backend.tokenizer.add_tokens(_added_tokens(vocabulary, backend.tokenizer))
    return backend._replace(
        # llama.cpp overrules the files of Gemma 4, which say no.
        adds_bos=vocabulary.get("add_bos_token", backend.adds_bos) or vocabulary.model == "gemma4",
        adds_eos=vocabulary.get("add_eos_token", backend.adds_eos),
    )


def _byte_level(vocabulary: Vocabulary) -> Backend:
    name = vocabulary.get("pre") or "default"
    rule, refusal = RULES.get(name), None
    letters = set(_BYTE_LETTERS.values())
    if rule is None:
        rule, refusal = Rule(()), f"the rule {name!r} for splitting text is not supported"
        if not all(map(letters.issuperset, _tokens_by_kind(vocabulary, Kind.NORMAL))):
            raise Ctx2LoraError(refusal)  # its tokens are not spelt in bytes either
    tokenizer = _bpe(vocabulary, _listed_merges(vocabulary), ignore_merges=rule.takes_whole_words)
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in rule.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    # A byte that has no token is dropped, and its neighbours must not be joined across it.
    if missing := "".join(sorted(letters - vocabulary.ids.keys())):
        steps.append(pre_tokenizers.Split(Regex(f"[{_escaped(missing)}]"), "removed"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    # These are plain text, but the decoder would take each of their letters for a byte.
    respelt = [
        _respelling(token, "".join(_BYTE_LETTERS[byte] for byte in token.encode()))
        for token in _tokens_by_kind(vocabulary, *_FOUND_WHOLE)
        if letters.issuperset(token) and not token.isascii()
    ]
    tokenizer.decoder = decoders.Sequence([_without_unused(), *respelt, decoders.ByteLevel()])
    return Backend(tokenizer, rule.adds_bos, refusal=refusal)


def _sentencepiece(vocabulary: Vocabulary) -> Backend:
    # Special tokens are cut out of the text before merging, unless the text spells one with a
    # space.
    gone = {t for t in _tokens_by_kind(vocabulary, *_FOUND_WHOLE) if _SPACE not in t}
    listed = zip(vocabulary.tokens, vocabulary.per_token("scores", 0.0), strict=True)
    scores = {token: score for token, score in listed if token not in gone}
    merges = [(a, b) for a, b in derive_merges(scores) if a not in gone and b not in gone]
    # A list of merges cannot join a character that is no token by itself.
    has_all_parts = all(left in scores and right in scores for left, right in merges)
    is_exact = has_all_parts and not has_harmful_ties(merges, scores)
    tokenizer = _bpe(vocabulary, merges, byte_fallback=True)
    has_prefix = vocabulary.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend(_SPACE)] if has_prefix else []), normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = _piece_decoder(vocabulary, has_prefix)
    return Backend(tokenizer, adds_bos=True, cutter=None if is_exact else LeftmostFirst(scores))


def _gemma4(vocabulary: Vocabulary) -> Backend:
    tokenizer = _bpe(vocabulary, _listed_merges(vocabulary), byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.decoder = _piece_decoder(vocabulary, has_prefix=False)
    return Backend(tokenizer)


def _unigram(vocabulary: Vocabulary) -> Backend:
    names = _names(vocabulary, ())
    scored = list(zip(names, vocabulary.per_token("scores", 0.0), strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, vocabulary.special_id("unknown")))
    steps: list[Any] = [normalizers.NFC()] if vocabulary.get("normalizer.nfc") else []
    if table := vocabulary.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(byte % 256 for byte in table)))
    has_prefix = vocabulary.get("add_space_prefix", False)
    if vocabulary.get("remove_extra_whitespaces"):
        steps += [normalizers.Prepend(" "), normalizers.Replace(Regex(r" +(?= |\z)"), "")]
    elif has_prefix:  # before the first word, and not before the spaces that lead up to it
        steps.append(normalizers.Replace(Regex(r"\A *\K(?=[^ ])"), " "))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = _piece_decoder(vocabulary, has_prefix)
    return Backend(tokenizer, adds_eos=True)


_BUILDERS: dict[str, Callable[[Vocabulary], Backend]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "t5": _unigram,
}


def _listed_merges(vocabulary: Vocabulary) -> list[Merge]:
    """A merge that is listed twice keeps its first rank. Its left part may be a space."""
    lines = dict.fromkeys(vocabulary.get("merges"))
    cuts = ((line, line.find(" ", 1)) for line in lines)
    return [(line[:at], line[at + 1 :]) for line, at in cuts if at > 0]


def _bpe(vocabulary: Vocabulary, merges: list[Merge], **options: Any) -> Tokenizer:
    names = _names(vocabulary, merges)
    if options.get("byte_fallback") and (unknown := vocabulary.special_id("unknown")) is not None:
        options["unk_token"] = names[unknown]
    ids = {name: number for number, name in enumerate(names)}
    known = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
    return Tokenizer(models.BPE(ids, known, **options))


def _names(vocabulary: Vocabulary, merges: Iterable[Merge]) -> list[str]:
    """The tokens, with a mark on each unused one that no text can lead to."""
    unused = {token for token in _tokens_by_kind(vocabulary, Kind.UNUSED) if len(token) > 1}
    for left, right in merges if unused else ():
        unused.difference_update((left, right, left + right))
    return [_UNUSED_MARK + token if token in unused else token for token in vocabulary.tokens]


def _added_tokens(vocabulary: Vocabulary, tokenizer: Tokenizer) -> list[AddedToken]:
    is_phi3 = re.search("phi-?3", vocabulary.metadata.get("general.name", "").lower()) is not None
    added = []
    for number, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
        if kind in _FOUND_WHOLE:
            # No file records that Phi-3's tokens swallow the spaces after them.
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            is_special = kind != Kind.USER_DEFINED
            added.append(AddedToken(token, special=is_special, rstrip=strips, normalized=False))
        elif kind == Kind.UNUSED and (name := tokenizer.id_to_token(number)) != token:
            added.append(AddedToken(name, special=True, normalized=False))
    return added


def _piece_decoder(vocabulary: Vocabulary, has_prefix: bool) -> Any:
    """SentencePiece's decoder. In a special token, the sign for a space stays as it is."""
    restored = [
        _respelling(token.replace(_SPACE, " "), token)
        for token in _tokens_by_kind(vocabulary, *_FOUND_WHOLE)
        if _SPACE in token
    ]
    steps = [_without_unused(), decoders.Replace(_SPACE, " "), *restored]
    steps += [decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, *([decoders.Strip(" ", left=1)] if has_prefix else [])])


def _without_unused() -> Any:
    return decoders.Replace(Regex(rf"\A{_UNUSED_MARK}.+"), "")


def _respelling(token: str, spelling: str) -> Any:
    return decoders.Replace(Regex(rf"\A{_escaped(token)}\z"), spelling)


def _escaped(text: str) -> str:
    """For Oniguruma, whose patterns `tokenizers` takes."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _tokens_by_kind(vocabulary: Vocabulary, *kinds: Kind) -> list[str]:
    pairs = zip(vocabulary.tokens, vocabulary.kinds, strict=True)
    return [token for token, kind in pairs if kind in kinds]
