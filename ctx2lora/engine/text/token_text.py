"""What single tokens spell, for logprobs."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ctx2lora.engine.text.detokenizer import BROKEN, Spelling

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(spelling: Spelling, token: int) -> bytes:
    """A token's bytes inside a text, where it may have a space that it would lose at the start."""
    if token in spelling.hidden:
        return spelling.hidden[token].encode()
    decode = spelling.decoder.decode
    if BROKEN in (alone := decode([token])):  # part of a character
        name = spelling.decoder.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if set(name) <= _byte_letters().keys() and not name.isascii():
            return bytes(map(_byte_letters().__getitem__, name))
    return str(decode([token, token])[len(alone) :]).encode()


class Offsets:
    """Where each token begins in a text, in characters."""

    def __init__(self, start: int = 0) -> None:
        self._at, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, spelt: bytes) -> int:
        at = self._at
        self._at += len(self._decoder.decode(spelt))
        return at


def offsets_in(text: str, tokens: Iterable[bytes]) -> Iterator[int]:
    """Where each token begins in the text. What the tokenizer has added takes no room."""
    data, at, offsets = text.encode(), 0, Offsets()
    for spelt in tokens:
        found = next(each for each in (spelt, spelt.lstrip(), b"") if data.startswith(each, at))
        at += len(found)
        yield offsets.add(found)


@cache
def _byte_letters() -> dict[str, int]:
    return {letter: byte for byte, letter in bytes_to_unicode().items()}
