"""Small trained vocabularies, written as GGUF files and folders, for the tests of app/text."""

import io
import json
from functools import cache
from pathlib import Path

import gguf
import sentencepiece
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mlx_run.app.text.files.loading import tokenizer_for
from mlx_run.quant.files.checkpoint import open_checkpoint

CORPUS = [line for line in Path(json.__file__).read_text("utf-8").splitlines() if line]
CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PHI = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n"
CHATML_TOKENS = {"<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "</think>": 4}
PHI_TOKENS = dict.fromkeys(["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"], 3)

_FRAGMENTS = ["the", " json", "  ", "\n", "\t", "1024", "it's", "ď", "🙂", "日本", "<", "|>", "<|end|>", "<|im_end|>"]
texts = st.lists(st.sampled_from(_FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=3)).map("".join)


def load(path):
    return tokenizer_for(open_checkpoint(Path(path)))


def user(content):
    return {"role": "user", "content": content}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


@cache
def byte_level():
    """The reference for `pre` = "gpt-2"."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    return tokenizer


@cache
def pieces():
    """The reference for SentencePiece, with Llama's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def byte_level_keys(added=CHATML_TOKENS):
    model = json.loads(byte_level().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*tokens, *added],
        "token_type": [1] * len(tokens) + list(added.values()),
        "merges": [" ".join(pair) for pair in model["merges"]],
    }


def sentencepiece_keys(added=PHI_TOKENS):
    model, ids = pieces(), range(pieces().get_piece_size())
    types = [2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in ids]
    return {
        "model": "llama",
        "tokens": [*map(model.id_to_piece, ids), *added],
        "token_type": [*types, *added.values()],
        "scores": [*map(model.get_score, ids), *[0.0] * len(added)],
    }


def from_gguf(folder, keys, *, architecture="llama", template=None, **changes):
    """A change to None removes the key. A token's spelling may stand for its id."""
    path = folder / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, architecture)
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in (keys | changes).items():
        if key.endswith("_token_id") and isinstance(value, str):
            value = keys["tokens"].index(value)
        if value is not None:
            adders[type(value)](f"tokenizer.ggml.{key}", value)
    if template:
        writer.add_string("tokenizer.chat_template", template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return load(path)


def write_folder(folder, backend=None, *, config=(), files=(), **settings):
    """`settings` go into tokenizer_config.json, and `files` are further texts by name."""
    if backend:
        backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **dict(config)}))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    )
    for name, text in dict(files).items():
        (folder / name).write_text(text, "utf-8")
    return folder


def chatml_backend():
    backend = Tokenizer.from_str(byte_level().to_str())
    backend.add_special_tokens([text for text, kind in CHATML_TOKENS.items() if kind == 3])
    return backend


def spelled(tokenizer, ids):
    return [tokenizer.token_bytes(token).decode(errors="replace") for token in ids]
