"""The tokenizer in a GGUF file's metadata."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from tokenizers import AddedToken

from mlx_run.app.text.alphabet import SPACE_MARK, to_alphabet
from mlx_run.app.text.control import CONTROL_SPELLING
from mlx_run.app.text.files.splits import splitting_named, unnamed_splitting
from mlx_run.app.text.files.vocabulary import Merges, byte_level, every_split, numbered, sentencepiece
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import UnsupportedError


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_PREFIX = "tokenizer.ggml."
_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
_KEEP_WHITESPACE = ("<s>", "<unk>", "<|endoftext|>")
# Gemma's SentencePiece takes these whole, before any merge. Ollama's files type them as ordinary tokens.
_GEMMA_WHOLES = re.compile(rf"{SPACE_MARK}{{2,}}|\n+|\t+|</?[a-z]\w*>")


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    keys = {key.removeprefix(_PREFIX): metadata[key] for key in metadata if key.startswith(_PREFIX)}
    kind, architecture = metadata[_PREFIX + "model"], metadata.get("general.architecture")
    if kind not in ("llama", "gemma4", "gpt2"):
        raise UnsupportedError(
            f"This file's tokenizer, {kind!r:.60}, is neither SentencePiece nor byte-level BPE. "
            "Use the model's safetensors form."
        )
    tokens = list(metadata[_PREFIX + "tokens"])
    if keys.get("pre") == "gemma4":  # Ollama calls it "llama", with dummies for scores
        kind = "gemma4"
    if kind == "llama":
        keys = _SENTENCEPIECE_DEFAULTS | keys
    types = _token_types(tokens, keys)
    if str(architecture).startswith("gemma"):  # whatever a file omits or says
        keys |= {"add_space_prefix": False, "add_bos_token": True}
        if kind == "llama":
            _retype_gemma_wholes(tokens, types)
    if kind == "gpt2" and "\udc80" in tokens:  # before October 2023, tokens were stored as raw bytes
        tokens = [
            to_alphabet(token.encode(errors="surrogateescape")) if is_normal else token
            for token, is_normal in zip(tokens, types == TokenType.NORMAL, strict=True)
        ]
    ids = {name: int(keys.get(f"{key}_token_id", -1)) for name, key in _NAMES.items()}
    named = {name: tokens[token] for name, token in ids.items() if 0 <= token < len(tokens)}
    vocabulary = _vocabulary(tokens, types)

    if kind == "llama":
        ranked = np.argsort(-_one_per_token(keys, "scores", len(tokens)), kind="stable")
        wholes = [tokens[token] for token in ranked[types[ranked] == TokenType.NORMAL].tolist()]
        add_space = keys.get("add_space_prefix", True)
        merges = every_split(wholes, vocabulary)
        backend = sentencepiece(vocabulary, merges, unknown=named.get("unk_token"), add_space=add_space)
    elif kind == "gemma4":
        keys.setdefault("add_bos_token", True)
        backend = sentencepiece(vocabulary, _stored_merges(metadata), unknown=named.get("unk_token"), add_space=False)
    else:
        is_named = keys.get("pre", "") not in ("", "default")
        splitting = splitting_named(keys["pre"] if is_named else unnamed_splitting(vocabulary, architecture))
        keys.setdefault("add_bos_token", splitting.add_bos)
        backend = byte_level(vocabulary, _stored_merges(metadata), splitting)

    # Phi-3's role tokens swallow the whitespace after them. GGUF has no flag for that.
    strips = kind == "llama" and architecture in ("phi3", "phimoe")
    backend.add_tokens(
        [
            AddedToken(
                tokens[token],
                special=bool(types[token] != TokenType.USER_DEFINED),
                normalized=False,
                rstrip=strips and tokens[token] not in _KEEP_WHITESPACE,
            )
            for token in np.flatnonzero((types != TokenType.NORMAL) & (types != TokenType.BYTE)).tolist()
        ]
    )
    stops = [keys.get(f"{name}_token_id", -1) for name in ("eos", "eot", "eom")] + list(keys.get("eos_token_ids", ()))
    return Tokenizer(
        backend,
        named_tokens=named,
        add_bos=bool(keys["add_bos_token"]),
        stop_ids=map(int, stops),
        templates=gguf_templates(metadata),
    )


def _one_per_token(keys: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    values = np.array(keys[name])
    if values.shape != (count,):
        raise ValueError(f"{name} has {values.size} entries for {count} tokens")
    return values


def _token_types(tokens: list[str], keys: Mapping[str, Any]) -> np.ndarray:
    count = len(tokens)
    types = _one_per_token(keys, "token_type", count) if "token_type" in keys else np.full(count, TokenType.NORMAL)
    declared = {keys.get(f"{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
    for token, text in enumerate(tokens):
        if text.endswith((">", "]")) and (token in declared or CONTROL_SPELLING.fullmatch(text)):
            types[token] = TokenType.CONTROL
    return types


def _retype_gemma_wholes(tokens: list[str], types: np.ndarray) -> None:
    for token, text in enumerate(tokens):
        if _GEMMA_WHOLES.fullmatch(text) and types[token] == TokenType.NORMAL:
            tokens[token], types[token] = text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED


def _vocabulary(tokens: list[str], types: np.ndarray) -> dict[str, int]:
    """Turns all but the last of tokens spelled alike into padding, in place, so that every id has a spelling."""
    vocabulary = numbered(tokens)
    if len(vocabulary) == len(tokens):
        return vocabulary
    for token, text in enumerate(tokens):
        if vocabulary[text] != token:
            tokens[token], types[token] = f"<|duplicate_{token}|>", TokenType.UNUSED
    return numbered(tokens)


def _stored_merges(metadata: Mapping[str, Any]) -> Merges:
    return [merge.partition(" ")[::2] for merge in metadata[_PREFIX + "merges"]]


def gguf_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: text for name, key in keys.items() if (text := metadata.get(key)) and isinstance(text, str)}
