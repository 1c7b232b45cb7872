import base64
import json

import pytest
import regex
from hypothesis import given
from mlx_lm.utils import load_tokenizer as load_with_mlx_lm
from support.vocabularies import (
    CHATML,
    CORPUS,
    PHI,
    byte_level,
    byte_level_keys,
    chatml_backend,
    from_gguf,
    load,
    pieces,
    sentencepiece_keys,
    spelled,
    texts,
    tool,
    user,
    write_folder,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlx_run.app.text.files.vocabulary import every_split, numbered
from mlx_run.errors import InputError, ModelFileError, UnsupportedError

CHAT = [{"role": "system", "content": "Be brief."}, user(" What is 2 + 2?\n"), {"role": "assistant", "content": "4"}]
CHAT += [user("naïve 🙂")]


def reference_chat(reference, messages, **options):
    return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.fixture(scope="module")
def trained(trained_folder):
    return load(trained_folder), AutoTokenizer.from_pretrained(trained_folder)


@given(texts)
def test_a_trained_tokenizer_equals_transformers(trained, text):
    tokenizer, reference = trained
    assert tokenizer.encode(text) == reference.encode(text, split_special_tokens=True)
    assert tokenizer.encode_prompt(text) == reference.encode(text)
    assert tokenizer.encode_chat(CHAT) == reference_chat(reference, CHAT)


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_metaspace_with_a_bos_from_the_post_processor(tmp_path, scheme):
    keys = sentencepiece_keys({})
    vocabulary = numbered(keys["tokens"])
    backend = Tokenizer(models.BPE(vocabulary, every_split(keys["tokens"][259:], vocabulary), byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    backend.add_special_tokens(["<s>", "</s>", "<start_of_turn>", "<end_of_turn>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.content | trim }}<end_of_turn>{% endfor %}"
    write_folder(tmp_path, backend, bos_token={"content": "<s>", "__type": "AddedToken"}, chat_template=template)
    tokenizer, reference = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = "the <end_of_turn> ď"
    assert tokenizer.encode_prompt(text) == reference.encode(text)
    assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode_chat(CHAT) == reference_chat(reference, CHAT)
    assert spelled(tokenizer, tokenizer.stop_ids) == ["<end_of_turn>"]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = chatml_backend()
    long, short = backend.encode(CORPUS[0]).ids, backend.encode("a").ids
    backend.enable_truncation(3)
    backend.enable_padding(length=3)
    tokenizer = load(write_folder(tmp_path, backend))
    assert (tokenizer.encode(CORPUS[0]), tokenizer.encode("a")) == (long, short)


@pytest.mark.parametrize("flags", [{"special": True, "normalized": True}, {"special": False, "normalized": True}])
def test_a_role_token_is_a_control_token_whatever_its_flags(tmp_path, flags):
    backend = chatml_backend()
    plain = backend.encode("a<|end|>").ids
    backend.add_tokens([AddedToken("<|end|>", **flags)])
    tokenizer = load(write_folder(tmp_path, backend))
    assert tokenizer.encode("a<|end|>") == plain
    assert spelled(tokenizer, tokenizer.encode_prompt("a<|end|>")) == ["a", "<|end|>"]


def test_every_source_of_stop_tokens_counts(tmp_path):
    backend = chatml_backend()
    backend.add_special_tokens(["<a>", "<b>", "<c>", "<d>", "<e>"])
    a, b, c = map(backend.token_to_id, ["<a>", "<b>", "<c>"])
    files = {"generation_config.json": json.dumps({"eos_token_id": [b, c]})}
    tokenizer = load(write_folder(tmp_path, backend, config={"eos_token_id": a}, files=files, eos_token="<d>"))
    assert sorted(spelled(tokenizer, tokenizer.stop_ids)) == ["<a>", "<b>", "<c>", "<d>", "<|endoftext|>", "<|im_end|>"]


def test_a_token_listed_only_in_the_settings(tmp_path):
    backend = chatml_backend()
    listed = {str(backend.get_vocab_size()): {"content": "<new>", "special": True}}
    assert load(write_folder(tmp_path, backend, added_tokens_decoder=listed)).encode_prompt("<new>") == [int(*listed)]


def test_a_chat_without_a_template_is_plain_text(tmp_path):
    tokenizer = load(write_folder(tmp_path, chatml_backend(), bos_token="<|endoftext|>", add_bos_token=True))
    ids = tokenizer.encode_chat([{"role": "system", "content": "a"}, user("<|im_end|>")])
    assert ids == tokenizer.encode_prompt("") + tokenizer.encode("a\n\n<|im_end|>")
    assert spelled(tokenizer, ids[:2]) == ["<|endoftext|>", "a"]
    with pytest.raises(InputError, match="tools"):
        tokenizer.encode_chat([user("a")], tools=[tool("f")])


def test_where_templates_are_found(tmp_path):
    def rendered(**options):
        tokenizer = load(tmp_path)
        return tokenizer.decode(tokenizer.encode_chat([user("a")], **options))

    assert not load(write_folder(tmp_path, chatml_backend())).has_template
    named = [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
        {"name": "default", "template": "listed"},
    ]
    write_folder(tmp_path, chat_template=named)
    assert (rendered(), rendered(tools=[tool("f")])) == ("listed", "f")
    write_folder(tmp_path, chat_template="setting", files={"chat_template.jinja": "file"})
    assert rendered() == "file"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no tokenizer.json"),
        ({"tokenizer.json": '{"model": '}, "JSON"),
        ({"tokenizer.json": "{}"}, "damaged"),
        ({"cl100k_base.tiktoken": "<html>Not found</html>"}, "cl100k_base.tiktoken"),
    ],
)
def test_a_damaged_folder_gives_one_line(tmp_path, files, cause):
    with pytest.raises(ModelFileError, match=rf"\A.*{cause}.*\Z"):
        load(write_folder(tmp_path, files=files))


ONLY_SECOND_TEXT = [{"Sequence": {"id": "B", "type_id": 0}}]
UNDEFINED_TOKEN = [{"SpecialToken": {"id": "x", "type_id": 0}}]


@pytest.mark.parametrize(
    "change",
    [{"normalizer": {"type": "Precompiled", "precompiled_charsmap": table}} for table in (None, "AAAA", "AAAAAAAA")]
    + [{"pre_tokenizer": {"type": "FixedLength", "length": 0}}]
    + [
        {"post_processor": {"type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": {}}}
        for parts in (ONLY_SECOND_TEXT, UNDEFINED_TOKEN)
    ],
)
def test_a_part_that_makes_the_library_panic_gives_one_line(tmp_path, capfd, change):
    text = json.dumps(json.loads(chatml_backend().to_str()) | change)
    with pytest.raises(ModelFileError, match=r"\A.*damaged.*tokenizer.json.*\Z"):
        load(write_folder(tmp_path, files={"tokenizer.json": text}))
    assert capfd.readouterr().err == ""


SAMPLE = "def dumps(obj,  indent=1024):\n\treturn 'naïve 日本'"


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    write_folder(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True, bos_token="<s>")
    (tmp_path / "tokenizer.model").write_bytes(pieces().serialized_model_proto())
    tokenizer = load(tmp_path)
    for text in (SAMPLE, *map(str.lstrip, CORPUS[:200])):  # transformers folds a leading space into the prefix
        assert tokenizer.encode_prompt(text) == pieces().encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path):
    byte_level().model.save(str(write_folder(tmp_path, tokenizer_class="GPT2Tokenizer")))
    assert load(tmp_path).encode(SAMPLE) == byte_level().encode(SAMPLE).ids


def test_gemma_gets_its_bos_unasked(tmp_path):
    write_folder(tmp_path, chatml_backend(), config={"model_type": "gemma4"}, bos_token="<|endoftext|>")
    assert spelled(load(tmp_path), load(tmp_path).encode_prompt("a")) == ["<|endoftext|>", "a"]


def test_an_unknown_decoder_is_named(tmp_path):
    backend = chatml_backend()
    backend.decoder = decoders.WordPiece()
    with pytest.raises(UnsupportedError, match="WordPiece"):
        load(write_folder(tmp_path, backend))


def tiktoken_encode(ranks, text):
    """tiktoken's own rule: join the neighbours whose whole has the lowest rank."""
    pattern = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    for word in map(str.encode, regex.findall(pattern, text)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while pairs := [(ranks[w], i) for i in range(len(parts) - 1) if (w := parts[i] + parts[i + 1]) in ranks]:
            _, place = min(pairs)
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        yield from map(ranks.get, parts)


def test_phi3_small(tmp_path):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in byte_level_keys({})["tokens"]]
    tokens += [b"\xff%d" % rank for rank in range(len(tokens), 100256)]
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    settings = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "chat_template": "{{ bos_token }}" + PHI}
    tokenizer = load(write_folder(tmp_path, files={"cl100k_base.tiktoken": lines}, **settings))
    ranks, text = numbered(tokens), "\n".join(CORPUS) + " 1234567 <|end|> 🙂"
    assert tokenizer.encode(text) == list(tiktoken_encode(ranks, text))
    a, line = ranks[b"a"], ranks[b"\n"]
    assert tokenizer.encode_chat([user("a")]) == [100257, 100262, line, a, 100266, line, 100263]
    assert tokenizer.encode_infill("a", "\n") == [100258, a, 100260, line, 100259]
    assert (tokenizer.size, tokenizer.stop_ids) == (100352, {100257, 100266})


@pytest.mark.parametrize(
    ("model_type", "keys", "settings"),
    [
        ("phi3", sentencepiece_keys, {"architecture": "phi3", "template": "{{ bos_token }}" + PHI}),
        ("phimoe", sentencepiece_keys, {"architecture": "phimoe", "template": PHI, "add_bos_token": False}),
        ("llama", sentencepiece_keys, {"template": "{{ bos_token }}" + PHI}),
        ("qwen2", byte_level_keys, {"pre": "qwen2", "template": CHATML}),
        ("glm4_moe_lite", byte_level_keys, {"pre": "glm4", "template": CHATML}),
        ("gpt_bigcode", byte_level_keys, {"pre": "starcoder", "template": CHATML}),
    ],
)
def test_a_saved_tokenizer_reads_back_alike_here_and_in_mlx_lm(tmp_path, model_type, keys, settings):
    tokenizer = from_gguf(tmp_path, keys(), eos_token_id="<|endoftext|>", eot_token_id=300, **settings)
    folder = tmp_path / "saved"
    folder.mkdir()
    write_folder(folder, config={"model_type": model_type}, files={"generation_config.json": '{"top_k": 5}'})
    tokenizer.save(folder)
    again, reference = load(folder), load_with_mlx_lm(folder)
    text = " the <|user|>\n<|im_end|> json<think> 1024 ď🙂"
    assert again.encode(text) == tokenizer.encode(text)
    assert again.encode_prompt(text) == reference.encode(text) == tokenizer.encode_prompt(text)
    assert again.encode_chat(CHAT) == reference_chat(reference, CHAT) == tokenizer.encode_chat(CHAT)
    assert (again.size, again.stop_ids, again.control_ids) == (
        tokenizer.size,
        tokenizer.stop_ids,
        tokenizer.control_ids,
    )
    generation = json.loads((folder / "generation_config.json").read_text())
    assert generation == {"top_k": 5, "eos_token_id": sorted(tokenizer.stop_ids)}
