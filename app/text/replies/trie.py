"""A vocabulary as llguidance needs it, made once for each tokenizer."""

import re
import weakref
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from mlx_run.app.text.schemas import bad_schema
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import UnsupportedError

_PLACE_IN_GRAMMAR = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n(?s:.*)")


class Trie:
    """The control tokens in the dialect's markers count as their spelling, so a grammar need only speak of text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise UnsupportedError(
                "This model has no stop token, so it cannot follow a JSON schema. Use another model."
            )
        self._tokenizer = weakref.proxy(tokenizer)  # this object must not keep its key alive
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        markers = " ".join(_strings(tokenizer.dialect)).encode()
        silent = {token for token in tokenizer.control_ids if self.tokens[token] not in markers}
        self.special_token_ids = sorted(silent | tokenizer.stop_ids)
        stops, slices = sorted(tokenizer.stop_ids), LLTokenizer.json_slices()
        self._trie = LLTokenizer(TokenizerWrapper(self), eos_token=stops, slices=slices)
        self._longer: dict[bytes, list[int]] = {}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the schema forces, such as a key."""
        ids: list[int] = self._tokenizer.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self.tokens.index(bytes([byte])) for byte in data]  # the tokenizer's normaliser changed it

    def spelled(self, data: bytes) -> list[int]:
        text = data.decode(errors="ignore")
        rest = data.removeprefix(text.encode()) if data.startswith(text.encode()) else b""  # half a character
        return self._trie.greedy_tokenize(text) + self._trie.tokenize_bytes(rest)

    def longer_than(self, start: bytes) -> list[int]:
        """The tokens that begin with `start` and go on."""
        if start not in self._longer:
            found = (token for token, data in enumerate(self.tokens) if data.startswith(start))
            self._longer[start] = [token for token in found if self.tokens[token] != start]
        return self._longer[start]

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise bad_schema(_PLACE_IN_GRAMMAR.sub("", matcher.get_error()))
        return matcher


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple) or hasattr(value, "__dataclass_fields__"):
        for inner in value if isinstance(value, tuple) else vars(value).values():
            yield from _strings(inner)


_tries: weakref.WeakKeyDictionary[Tokenizer, Trie] = weakref.WeakKeyDictionary()


def trie_of(tokenizer: Tokenizer) -> Trie:
    if tokenizer not in _tries:
        _tries[tokenizer] = Trie(tokenizer)
    return _tries[tokenizer]
