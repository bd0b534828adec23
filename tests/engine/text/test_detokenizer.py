import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, ByT5Tokenizer

from ctx2lora.bench import SMALL_MODEL
from ctx2lora.engine.text.detokenizer import Detokenizer, Spelling, make_spelling

TEXT = "Héllo 世界 🙂🚀 and so on"


def text_of(decoder, before, ids, stops=(), hidden=None):
    detokenizer, pieces = Detokenizer(Spelling(decoder, hidden or {}), stops, before), []
    for count, token in enumerate(ids, 1):
        if not detokenizer.is_stopped:
            pieces.append(detokenizer.add(token, count == len(ids)))
    return "".join(pieces)


def byte_fallback():
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {chr(n): 256 + n for n in range(128)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "in Python"])
def test_a_prompt_may_end_anywhere_even_inside_a_character(kind):
    if kind == "byte fallback":
        ids = (decoder := byte_fallback()).encode(TEXT).ids
    else:
        tokenizer = (
            ByT5Tokenizer() if kind == "in Python" else AutoTokenizer.from_pretrained(SMALL_MODEL)
        )
        decoder, ids = (
            make_spelling(tokenizer).decoder,
            tokenizer.encode(TEXT, add_special_tokens=False),
        )
    for cut in range(len(ids)):
        whole = (
            text for end in range(cut, -1, -1) if TEXT.startswith(text := decoder.decode(ids[:end]))
        )
        assert next(whole) + text_of(decoder, ids[:cut], ids[cut:]) == TEXT


def test_stray_bytes_lose_nothing():
    assert (
        text_of(byte_fallback(), [], [*"世".encode(), 0xFF, 256 + ord("a"), 0xE4])
        == "世\ufffda\ufffd"
    )


@pytest.mark.parametrize(
    ("stops", "expected"), [(["界 🙂 x", "nd s"], "Héllo 世界 🙂🚀 a"), (["on!"], TEXT)]
)
def test_text_never_goes_past_a_stop(stops, expected):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    assert (
        text_of(make_spelling(tokenizer).decoder, [28], tokenizer.encode(TEXT), stops) == expected
    )


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_end|>", "Let me see."),
        (".<|im_end|>It", "Let me see"),
        ("end|>", "Let me see."),
        ("Let me", ""),  # as the reader sees it
        ("<|im_end|>No", "Let me see.It rains"),
    ],
)
def test_a_stop_may_hold_special_tokens(stop, expected):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    ids = tokenizer.encode("Let<|im_start|> me see.<|im_end|>It rains")
    decoder, hidden = make_spelling(tokenizer)
    assert text_of(decoder, [], ids, [stop], hidden) == expected


def test_a_prompt_may_end_in_the_replacement_character():
    for decoder in byte_fallback(), AutoTokenizer.from_pretrained(SMALL_MODEL).backend_tokenizer:
        assert text_of(decoder, decoder.encode("ab\ufffd").ids, decoder.encode("c").ids) == "c"
