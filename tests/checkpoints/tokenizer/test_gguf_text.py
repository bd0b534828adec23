"""Text from a GGUF file's metadata. tests/oracles checks real vocabularies."""

import random
from itertools import pairwise

import gguf
import pytest
import torch
from tiny_models import byte_tokenizer, tiny_model
from tokenizers.pre_tokenizers import ByteLevel

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.bench.models import gguf_writer
from ctx2lora.checkpoints.generation_config import templated
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer, stored_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
CHAT = [{"role": "user", "content": "a"}]
WIDE = "<\uff5cend▁of▁sentence\uff5c>"


def byte_level(pre, merges=("o k",), others=None, **fields):
    """`others` are more tokens with their kinds. In a token, Ġ is a space and Ċ a new line."""
    plain = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
    kinds = {"<s>": CONTROL, "<end>": CONTROL} | dict.fromkeys(plain, NORMAL) | (others or {})
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*kinds],
        "token_type": [*kinds.values()],
        "merges": [*merges],
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | fields


def sentencepiece(scores, others=None, **fields):
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    kinds |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    kinds |= dict.fromkeys(scores, NORMAL) | (others or {})
    return {
        "model": "llama",
        "tokens": [*kinds],
        "token_type": [*kinds.values()],
        "scores": [float(scores.get(token, 0)) for token in kinds],
    } | fields


def add_fields(writer, fields):
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
    for key, value in fields.items():
        if value is not None:
            name = key if key.startswith(("tokenizer.", "general.")) else f"tokenizer.ggml.{key}"
            adders.get(type(value), writer.add_array)(name, value)


def write_vocabulary(path, fields):
    writer = gguf.GGUFWriter(path, "llama")
    add_fields(writer, fields)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture
def tokenizer_of(tmp_path):
    return lambda fields: load_tokenizer(write_vocabulary(tmp_path / "words.gguf", fields))


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    """Writes a model that answers any prompt with the tokens of `says`."""

    @torch.no_grad()
    def write(fields, says=()):
        model = tiny_model("llama", vocab_size=len(fields["tokens"]), tie_word_embeddings=False)
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        embedding, axes = model.model.embed_tokens.weight, torch.eye(model.config.hidden_size)
        embedding[:] = axes[0]
        for place, token in enumerate(map(fields["tokens"].index, says)):
            model.lm_head.weight[token], embedding[token] = 4 * axes[place], axes[place + 1]
        monkeypatch.setattr(gguf_writer, "_add_vocabulary", lambda w, *_: add_fields(w, fields))
        gguf_writer.write_gguf(model, tmp_path / "model.gguf")
        return tmp_path / "model.gguf"

    return write


def pieces(tokenizer, text, add_special_tokens=False):
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return " ".join(tokenizer.convert_ids_to_tokens(ids))


@pytest.mark.parametrize(
    ("pre", "text", "merges", "expected"),
    [
        ("llama-bpe", "12345", ["3 4", "1 2", "12 3", "4 5"], "123 45"),
        ("llama-bpe", "I'Ma", ["M a", "' M"], "I 'M a"),
        ("qwen2", "12", ["1 2"], "1 2"),
        ("qwen2", "e\u0301", ["Ã ©"], "e Ì ģ"),  # not composed into é
        ("deepseek-r1-qwen", "(a.\n", ["( a", ". Ċ"], "(a .Ċ"),
        ("refact", "a  1", ["Ġ 1", "Ġ Ġ"], "a ĠĠ 1"),
        ("smollm", "(a'S", ["( a", "' S"], "( a ' S"),
        ("gpt-2", "a  12", ["Ġ 1", "Ġ Ġ", "Ġ1 2"], "a Ġ Ġ12"),
        ("tekken", "aBc's", ["a B", "B c", "c '", "' s"], "a Bc 's"),
        ("tekken", "aÉ", ["a Ã"], "aÃ ī"),  # llama.cpp sees no capital here
        ("gpt-4o", "aBc's", ["a B", "c '"], "a B c' s"),
        (None, "a+!1234", ["3 4", "+ !", "1 2"], "a +! 12 3 4"),
        ("qwen2", "abc", ["a b", "b c", "a b"], "ab c"),  # the first place of a merge counts
    ],
)
def test_each_rule_cuts_where_llama_cpp_does(pre, text, merges, expected, tokenizer_of):
    tokenizer = tokenizer_of(byte_level(pre, merges))
    assert pieces(tokenizer, text) == expected
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("pre", "fields", "expected"),
    [
        ("llama-bpe", {}, "<s> xyz"),
        ("tekken", {}, "<s> xyz"),
        ("llama-bpe", {"add_bos_token": False}, "xyz"),
        ("smaug-bpe", {}, "x y z"),
        ("qwen2", {"add_bos_token": True, "add_eos_token": True}, "<s> x y z <end>"),
    ],
)
def test_the_first_token_and_whole_words_follow_the_rule(pre, fields, expected, tokenizer_of):
    tokenizer = tokenizer_of(byte_level(pre, others={"xyz": NORMAL}, **fields))
    assert pieces(tokenizer, "xyz", add_special_tokens=True) == expected


def test_nothing_is_joined_across_a_byte_that_has_no_token(tokenizer_of):
    fields = byte_level("smollm", ["! !"])
    fields["tokens"][fields["tokens"].index("Ą")] = "other"
    assert pieces(tokenizer_of(fields), "!\x04!") == "! !"


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_each_kind_of_token_is_read_and_spelt_in_its_own_way(is_byte_level, tokenizer_of):
    others = {WIDE: CONTROL, "<é>": USER_DEFINED, "  ": USER_DEFINED, "[PAD9]": UNUSED}
    fields = byte_level("qwen2", others=others)
    if not is_byte_level:
        fields = sentencepiece({"▁": 0}, others, add_space_prefix=False)
    tokenizer, ids = tokenizer_of(fields), [*map(fields["tokens"].index, others)]
    assert len(tokenizer) == len(fields["tokens"])
    assert tokenizer.encode(f"{WIDE}<é>  ", add_special_tokens=False) == ids[:3]
    assert len(tokenizer.encode("[PAD9]", add_special_tokens=False)) == len("[PAD9]")
    assert tokenizer.decode(ids) == f"{WIDE}<é>  "
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<é>  "


def test_a_plain_token_stays_plain_when_it_is_named_for_padding(tokenizer_of):
    tokenizer = tokenizer_of(byte_level("qwen2", ["! !"], padding_token_id=2))
    assert (tokenizer.pad_token, pieces(tokenizer, "!!")) == ("!", "!!")


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("", {}, "<s>"),
        (" a", {}, "<s> ▁ ▁a"),
        ("a</s>a</s> a", {}, "<s> ▁a </s> ▁a </s> ▁ ▁a"),
        ("aé", {"add_bos_token": False}, "▁a <0xC3> <0xA9>"),
        ("a a", {"add_space_prefix": False}, "<s> a ▁a"),
        ("</s>\n a<s> a", {"general.name": "Phi3"}, "<s> </s> ▁a <s> ▁ ▁a"),
    ],
)
def test_sentencepiece_puts_a_space_before_each_stretch(text, fields, expected, tokenizer_of):
    tokenizer = tokenizer_of(sentencepiece({"▁a": -1, "▁": -2, "a": -3}, **fields))
    assert pieces(tokenizer, text, add_special_tokens=True) == expected


def test_t5_takes_the_best_sum_of_scores_and_ends_a_text(tokenizer_of):
    scores = {"<pad>": 0, "</s>": 0, "<unk>": 0, "▁a": -1, "▁": -2, "ab": -2, "b": -4, "a": -5}
    fields = {"model": "t5", "tokens": [*scores], "scores": [*map(float, scores.values())]}
    fields |= {"token_type": [CONTROL, CONTROL, UNKNOWN] + [NORMAL] * 5}
    tokenizer = tokenizer_of(fields | {"add_space_prefix": True, "remove_extra_whitespaces": True})
    assert pieces(tokenizer, "  ab   aéé ", add_special_tokens=True) == "▁ ab ▁a <unk> </s>"


def by_definition(text, scores):
    symbols = [*("▁" + text).replace(" ", "▁")]
    while joins := [
        (-scores[a + b], at) for at, (a, b) in enumerate(pairwise(symbols)) if a + b in scores
    ]:
        at = min(joins)[1]
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    return " ".join(each if each in scores else f"<0x{ord(each):02X}>" for each in symbols)


@pytest.mark.parametrize("kind", ["distinct", "runs tie", "some tie", "all tie", "b is missing"])
def test_sentencepiece_joins_the_best_pair_and_among_equals_the_leftmost(kind, tokenizer_of):
    draw = random.Random(0)
    for _ in range(5):
        words = {"".join(draw.choices("ab▁", k=draw.randint(2, 4))) for _ in range(40)}
        worst = {"some tie": 3, "all tie": 0}.get(kind, 10**6)
        scores = {word: -draw.randint(0, worst) for word in sorted(words)}
        scores |= dict.fromkeys("a▁" if kind == "b is missing" else "ab▁", 0)
        scores |= {"▁" * n: -1e9 for n in range(2, 6) if kind == "runs tie"}
        tokenizer = tokenizer_of(sentencepiece(scores))
        for length in 3, 8, 20, 150:
            text = "".join(draw.choices(["a", "b", " ", "a", "b", " " * 7], k=length))
            assert pieces(tokenizer, text) == by_definition(text, scores)
            assert tokenizer.decode(tokenizer.encode(text)[1:]) == text


@pytest.mark.parametrize(
    ("default", "with_tools", "expected"),
    [
        ("{{ bos_token }}plain", "tools", ["<s>plain", "<s>tools"]),
        ("plain", None, ["<s>plain"] * 2),
        (None, "tools", ["<s>tools"] * 2),
        ("chatml", None, ["<s><|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"] * 2),
    ],
)
def test_a_chat_has_its_template_and_one_first_token(default, with_tools, expected, tokenizer_of):
    names = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": with_tools}
    tokenizer, tools = tokenizer_of(byte_level("llama-bpe", **names)), [{"type": "function"}]
    assert [
        templated(tokenizer, CHAT, tokenizer.chat_template, options)
        for options in ({}, {"tools": tools})
    ] == expected


@pytest.mark.parametrize(
    ("token", "others", "ends"),
    [
        ("<|eot_id|>", [], True),
        ("<end_of_turn>", [], True),
        (WIDE, [], True),
        ("<|file_sep|>", [], True),
        ("<|end|>", [], True),
        ("<|end|>", ["<|return|>", "<|call|>"], False),
        ("<|other|>", [], False),
    ],
)
def test_an_answer_ends_with_its_turn(token, others, ends, model_file):
    fields = byte_level("qwen2", others=dict.fromkeys([token, *others], USER_DEFINED))
    model = MultiLoraModel.from_pretrained(model_file(fields, ["ok", token, "!", "<end>"]))
    (answer,) = Engine(model).generate(["a"], max_new_tokens=5)
    assert (answer.text, answer.finish_reason) == ("ok" if ends else f"ok{token}!", "stop")
    generated = model.generate(torch.tensor([[9]]), max_new_tokens=5)
    assert generated[0, 1:].tolist() == answer.token_ids


def test_the_engine_never_says_a_token_that_the_file_suppresses(model_file):
    fields = byte_level("qwen2")
    fields["suppress_tokens"] = [fields["tokens"].index("!"), 0]
    model = MultiLoraModel.from_pretrained(model_file(fields, ["ok", "!"]))
    answers = Engine(model).generate(["a"], max_new_tokens=5, n=2)
    # With "!" barred all logits are equal, and the first token that is left is the end.
    assert [each.token_ids for each in answers] == [[fields["tokens"].index("ok"), 1]] * 2


def test_the_generation_config_is_the_file_s_unless_the_caller_says_otherwise(model_file):
    path = model_file(byte_level("qwen2", others={"</s>": NORMAL}, suppress_tokens=[7]))
    own = load_model(path).generation_config
    assert (own.eos_token_id, own.suppress_tokens) == ([1, 259], [7])
    assert load_model(path, eos_token_id=5).generation_config.eos_token_id == 5


@pytest.mark.parametrize(
    "fields",
    [
        byte_level("tekken", others={"[PAD9]": UNUSED}),
        sentencepiece({"ok": -1, "▁ok": -2, "▁": -3, "o": -4, "k": -5}, {"[PAD9]": UNUSED}),
        sentencepiece(dict.fromkeys(["ok", "▁ok", "▁", "o", "k"], 0), {"[PAD9]": UNUSED}),
    ],
    ids=["bytes", "scores", "tied scores"],
)
def test_grammars_hold_and_never_choose_an_unused_token(fields, model_file):
    engine = Engine(MultiLoraModel.from_pretrained(model_file(fields, ["[PAD9]"])))
    wish = {"choice": ["[PAD9] ok é🐈"]}
    (answer,) = engine.generate(["ok"], max_new_tokens=20, structured_outputs=wish)
    assert (answer.text, answer.finish_reason) == ("[PAD9] ok é🐈", "stop")


def test_an_unknown_rule_refuses_text_and_takes_ids(model_file, caplog):
    fields = byte_level("kimi-k2", **{"tokenizer.chat_template": "a"})
    engine = Engine(MultiLoraModel.from_pretrained(model_file(fields, ["ok", "<end>"])))
    assert "'kimi-k2'" in caplog.text
    assert engine.generate([[9]], max_new_tokens=3)[0].text == "ok"
    for prompt in "a", CHAT:
        with pytest.raises(Ctx2LoraError, match=r"rule 'kimi-k2'.*token ids"):
            engine.generate([prompt], max_new_tokens=3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "rwkv"}, "model, 'rwkv', is not supported"),
        ({"model": "none"}, "has no vocabulary"),
        ({"merges": None}, "merges is missing"),
        ({"token_type": [1]}, "token_type has 1 entries for 259 tokens"),
        ({"bos_token_id": 999}, "bos_token_id is missing"),
        ({"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ({"tokens": [b"a", b"\xff"]}, "token 1 of its vocabulary is not UTF-8"),
        ({"tokens": ["a", "b", "▁c"], "pre": "sarvam-moe"}, "rule 'sarvam-moe'"),
    ],
)
def test_a_vocabulary_that_cannot_be_read_is_refused_by_name(changes, cause, tokenizer_of):
    with pytest.raises(Ctx2LoraError, match=f"the tokenizer of .*words.gguf: .*{cause}"):
        tokenizer_of(byte_level("llama-bpe") | changes)


def test_any_part_of_a_split_file_has_the_first_one_s_vocabulary(tmp_path):
    write_vocabulary(tmp_path / "m-00001-of-00002.gguf", byte_level("qwen2"))
    later = write_vocabulary(tmp_path / "m-00002-of-00002.gguf", {})
    assert pieces(load_tokenizer(later), "ok") == "ok"


@pytest.mark.parametrize(("pre", "expected"), [("qwen2", "ok"), ("kimi-k2", "o k")])
def test_a_named_folder_s_tokenizer_serves_only_where_the_file_s_cannot(pre, expected, model_file):
    path = model_file(byte_level(pre))
    byte_tokenizer().save_pretrained(path.parent)
    assert pieces(stored_tokenizer(load_model(path.parent, gguf_file=path.name)), "ok") == expected


def test_a_tokenizer_that_merely_lies_beside_the_file_is_not_taken(model_file):
    path = model_file(byte_level("qwen2", model="rwkv"))
    byte_tokenizer().save_pretrained(path.parent)
    with pytest.warns(UserWarning, match="'rwkv'"):
        assert stored_tokenizer(load_model(path)) is None
