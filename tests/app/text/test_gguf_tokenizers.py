import json

import pytest
from hypothesis import given
from support.vocabularies import (
    CORPUS,
    PHI,
    PHI_TOKENS,
    byte_level,
    byte_level_keys,
    from_gguf,
    pieces,
    sentencepiece_keys,
    spelled,
    texts,
    user,
)
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlx_run.app.text.files.splits import splitting_named, unnamed_splitting
from mlx_run.app.text.files.vocabulary import byte_level as build_byte_level
from mlx_run.app.text.tokenizer import MAX_CHARACTERS
from mlx_run.errors import ContextOverflowError, InputError, ModelFileError, UnsupportedError


@given(texts)
def test_sentencepiece_equals_the_sentencepiece_library(phi, text):
    assert phi.encode(text) == pieces().encode(text)


def test_sentencepiece_on_its_whole_corpus(phi):
    text = "\n".join(CORPUS)
    assert phi.encode(text) == pieces().encode(text)


@given(texts)
def test_byte_level_equals_the_tokenizer_it_was_made_from(chatml, text):
    assert chatml.encode(text) == byte_level().encode(text).ids


@given(texts)
def test_plain_text_comes_back_and_holds_no_control_token(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not tokenizer.control_ids & set(ids)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_continuation(text))) == text.encode()


def test_a_trained_vocabulary_equals_its_tokenizer_json(tmp_path, trained_folder):
    reference = Tokenizer.from_file(str(trained_folder / "tokenizer.json"))
    model = json.loads(reference.to_str())["model"]
    keys = {"tokens": sorted(model["vocab"], key=model["vocab"].get), "merges": list(map(" ".join, model["merges"]))}
    text = "\n".join(CORPUS) + "naïve 日本語 🙂   12345"
    assert from_gguf(tmp_path, keys, model="gpt2", pre="smollm").encode(text) == reference.encode(text).ids


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("default", "HelloWorld|'|S| |123|45|(|a|)/|\n\n | b"),
        ("gpt-2", "HelloWorld|'|S| 12345|(|a|)/|\n\n | b"),
        ("starcoder", "HelloWorld|'|S| |1|2|3|4|5|(|a|)/|\n\n | b"),
        ("llama-bpe", "HelloWorld|'S| |123|45|(a|)/\n\n| | b"),
        ("glm4", "HelloWorld|'S| |123|45|(a|)/\n\n| | b"),
        ("qwen2", "HelloWorld|'S| |1|2|3|4|5|(a|)/\n\n| | b"),
        ("qwen35", "He\u0301llo|'S| |1|2|(a|)/\n\n| | b"),
        ("falcon", "HelloWorld|'|S| |123|45|(|a|)/`|\n\n | b"),
        ("deepseek-coder", "HelloWorld|'|S| |1|2|(|a|)/|\n|\n| | b"),
        ("deepseek-llm", "HelloWorld|'|S| |12345|(|a|)/|\n|\n| | b|日本"),
        ("deepseek-v3", "HelloWorld|'S| |123|45|(a|)/\n\n| | b|日本"),
        ("gpt-4o", "Hello|World'S| |123|45|(a|)/\n\n| | b"),
        ("tekken", "Hello|World|'S| |1|2|3|4|5|(a|)/\n\n| | b"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_way(pre, words):
    text = words.replace("|", "")
    cuts = build_byte_level({}, [], splitting_named(pre)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.parametrize("pre", [None, "default"])
@pytest.mark.parametrize(("architecture", "meant"), [("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("qwen3", "qwen2")])
def test_an_unnamed_pre_tokenizer_follows_from_the_architecture(tmp_path, pre, architecture, meant):
    text = "\n".join(CORPUS)
    unnamed = from_gguf(tmp_path, byte_level_keys(), architecture=architecture, pre=pre).encode(text)
    assert unnamed == from_gguf(tmp_path, byte_level_keys(), pre=meant).encode(text)
    assert unnamed != from_gguf(tmp_path, byte_level_keys(), pre=pre).encode(text)


def test_an_unnamed_pre_tokenizer_follows_from_a_telling_token():
    assert unnamed_splitting({"<|begin_of_text|>": 128000}, "llama") == "llama-bpe"
    assert unnamed_splitting({"<|begin_of_text|>": 5}, "llama") == "default"


@pytest.mark.parametrize(("kind", "space"), [(1, "▁"), (4, " ")], ids=["ollama", "llama.cpp"])
def test_gemma_has_no_space_prefix_and_takes_runs_whole(tmp_path, kind, space):
    keys = sentencepiece_keys({"\n\n\n": kind, space * 40: kind, "<table>": kind})
    tokenizer = from_gguf(tmp_path, keys, architecture="gemma3")
    runs = ["\n\n\n", " " * 40, "<table>"]
    assert spelled(tokenizer, tokenizer.encode_prompt("a" + "".join(runs))) == ["<s>", "a", *runs]


@pytest.mark.parametrize("names", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_goes_by_its_merges_and_stops_at_its_own_tokens(tmp_path, names):
    tokens = ["<unk>", "<bos>", "<turn|>", "<|tool_response>", "<0x21>", "a", "b", "▁", "ab", "▁a"]
    keys = {"tokens": tokens, "merges": ["▁ a", "a b"], "scores": [0.0] * 8 + [9.0, 1.0], "bos_token_id": 1}
    tokenizer = from_gguf(tmp_path, keys | names, architecture="gemma4")
    assert tokenizer.encode_prompt("ab ab!") == [1, 8, 9, 6, 4]
    assert tokenizer.decode([8, 9, 6, 4]) == "ab ab!"
    assert tokenizer.stop_ids == {2, 3}


@pytest.mark.parametrize(("pre", "whole"), [("glm4", True), ("llama-bpe", True), ("qwen2", False)])
def test_a_word_that_no_merge_makes(tmp_path, pre, whole):
    assert (len(from_gguf(tmp_path, byte_level_keys({"zqzq": 1}), pre=pre).encode("zqzq")) == 1) == whole


def test_qwen_composes_accents(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys(), pre="qwen2")
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")


@pytest.mark.parametrize("change", [{"pre": "klingon"}, {"model": "klingon"}])
def test_an_unknown_kind_is_named(tmp_path, change):
    with pytest.raises(UnsupportedError, match="klingon"):
        from_gguf(tmp_path, byte_level_keys(), **change)


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": None},
        {"model": None},
        {"merges": None},
        {"merges": ["no such\npair"]},
        {"merges": ["a"]},
        {"token_type": [1]},
        {"tokens": 7},
        {"eos_token_id": [1, 2]},
        {"model": "llama", "scores": [0.5]},
    ],
)
def test_damaged_metadata_gives_one_line(tmp_path, change):
    with pytest.raises(ModelFileError, match=r"\A.*damaged.*\Z"):
        from_gguf(tmp_path, byte_level_keys(), **change)


@pytest.mark.parametrize("kind", [1, 3, 4])
@pytest.mark.parametrize("architecture", ["phi3", "phimoe"])
def test_phi_role_tokens_are_control_tokens_that_eat_whitespace(tmp_path, kind, architecture):
    keys = sentencepiece_keys(dict.fromkeys(PHI_TOKENS, kind))
    tokenizer = from_gguf(tmp_path, keys, architecture=architecture, template=PHI, eos_token_id="<|endoftext|>")
    bos, role, *text, end, assistant = tokenizer.encode_chat([user("the <|end|>")])
    assert spelled(tokenizer, [bos, role, end, assistant]) == ["<s>", "<|user|>", "<|end|>", "<|assistant|>"]
    assert text == pieces().encode("the <|end|>")
    assert sorted(spelled(tokenizer, tokenizer.stop_ids)) == ["<|endoftext|>", "<|end|>"]
    assert tokenizer.encode_prompt("<|endoftext|>\n")[2:] == pieces().encode("\n")


def test_other_architectures_keep_the_whitespace(tmp_path):
    assert from_gguf(tmp_path, sentencepiece_keys()).encode_prompt("<|user|>\nthe")[2:] == pieces().encode("\nthe")


def test_without_a_space_prefix(tmp_path):
    tokenizer = from_gguf(tmp_path, sentencepiece_keys(), add_space_prefix=False)
    assert tokenizer.encode(" the") == pieces().encode("the")
    assert tokenizer.decode(tokenizer.encode(" the")) == " the"


@pytest.mark.parametrize(
    ("keys", "change", "count"),
    [
        (sentencepiece_keys, {}, 1),
        (sentencepiece_keys, {"add_bos_token": False}, 0),
        (byte_level_keys, {"pre": "glm4"}, 0),
        (byte_level_keys, {"pre": "llama-bpe"}, 1),
        (byte_level_keys, {"pre": "llama-bpe", "add_bos_token": False}, 0),
        (byte_level_keys, {"add_bos_token": True}, 1),
    ],
)
def test_one_bos_if_the_file_asks(tmp_path, keys, change, count):
    settings = {"bos_token_id": "<|endoftext|>", "template": "{{ bos_token }}{{ messages[0].content }}"}
    tokenizer = from_gguf(tmp_path, keys(), **settings, **change)
    assert spelled(tokenizer, tokenizer.encode_prompt("a")).count("<|endoftext|>") == count
    assert spelled(tokenizer, tokenizer.encode_chat([user("a")])).count("<|endoftext|>") == 1
    assert "<|endoftext|>" not in spelled(tokenizer, tokenizer.encode("a"))


def test_every_source_of_stop_tokens_counts(tmp_path):
    keys = byte_level_keys(dict.fromkeys(["<a>", "<b>", "<c>", "<d>", "<e>", "<|im_end|>", "<|user|>"], 3))
    listed = [keys["tokens"].index("<d>"), 10**6]
    tokenizer = from_gguf(
        tmp_path, keys, eos_token_id="<a>", eot_token_id="<b>", eom_token_id="<c>", eos_token_ids=listed
    )
    assert sorted(spelled(tokenizer, tokenizer.stop_ids)) == ["<a>", "<b>", "<c>", "<d>", "<|im_end|>"]


def test_glm_stops_on_all_three_when_it_declares_one(tmp_path):
    stops = ["<|endoftext|>", "<|observation|>", "<|user|>"]
    keys = byte_level_keys(dict.fromkeys([*stops, "<|assistant|>"], 3))
    tokenizer = from_gguf(tmp_path, keys, pre="glm4", eos_token_id="<|endoftext|>")
    assert sorted(spelled(tokenizer, tokenizer.stop_ids)) == stops


@pytest.mark.parametrize("kind", [3, 4])
def test_think_stays_plain(tmp_path, kind):
    tokenizer = from_gguf(tmp_path, byte_level_keys({"<think>": kind}))
    assert spelled(tokenizer, tokenizer.encode("<think>")) == ["<think>"]
    assert not tokenizer.control_ids


def test_a_2023_starcoder_file(tmp_path):
    keys = byte_level_keys(dict.fromkeys(["<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"], 1))
    current = from_gguf(tmp_path, keys, pre="starcoder")
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    raw = [bytes(map(byte_of.get, token)) for token in keys["tokens"]]
    old = from_gguf(tmp_path, keys, architecture="starcoder", pre=None, tokens=raw)
    text = "def f(x):\n    return x.y + 1024  # naïve 🙂"
    assert old.encode_infill(text, text) == current.encode_infill(text, text)
    assert old.decode(old.encode(text)) == text


def test_tokens_spelled_alike(tmp_path):
    keys = byte_level_keys({})
    tokenizer = from_gguf(tmp_path, keys, tokens=[*keys["tokens"], "zq", "zq"], token_type=[*keys["token_type"], 4, 4])
    assert tokenizer.size == len(keys["tokens"]) + 2
    assert tokenizer.decode(tokenizer.encode("azqa")) == "azqa"


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], "<fim_prefix>{}<fim_suffix>{}<fim_middle>"),
        (["<fim-prefix>", "<fim-middle>", "<fim-suffix>"], "<fim-prefix>{}<fim-suffix>{}<fim-middle>"),
        (["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"], "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>"),
    ],
)
def test_infill(tmp_path, markers, expected):
    tokenizer = from_gguf(tmp_path, byte_level_keys(dict.fromkeys(markers, 4)))
    prefix, suffix = f"a = '{markers[1]}' + ", "\nb"
    ids = tokenizer.encode_infill(prefix, suffix)
    assert tokenizer.decode(ids) == expected.format(prefix, suffix)
    assert sum(token in tokenizer.control_ids for token in ids) == 3


def test_sentencepiece_infill_puts_no_space_before_the_suffix(tmp_path):
    tokenizer = from_gguf(tmp_path, sentencepiece_keys(dict.fromkeys(["▁<PRE>", "▁<SUF>", "▁<MID>"], 1)))
    assert tokenizer.decode(tokenizer.encode_infill("a", "b")) == "<s>▁<PRE> a▁<SUF>b▁<MID>"


def test_no_infill_tokens(chatml):
    assert not chatml.can_infill
    with pytest.raises(UnsupportedError, match="fill-in-the-middle"):
        chatml.encode_infill("a", "b")


def test_text_that_cannot_be_encoded(tokenizer):
    for encode in (tokenizer.encode, tokenizer.encode_prompt, lambda text: tokenizer.encode_chat([user(text)])):
        with pytest.raises(InputError, match=r"lone surrogate \(U\+D83D\)"):
            encode("a\ud83d")
        with pytest.raises(ContextOverflowError, match="limit"):
            encode("a" * (MAX_CHARACTERS + 1))
        with pytest.raises(InputError, match="string"):
            encode(b"a")


def test_ids_beyond_the_vocabulary_have_no_text(tokenizer):
    assert tokenizer.decode([tokenizer.size, -1, 2**40]) == ""
