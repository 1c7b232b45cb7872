"""Keeps a reply to a JSON schema, by telling the sampler which tokens may come next."""

import json
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlx_run.app.text.reasons import one_line
from mlx_run.app.text.scanning import THINK_END, Scanner
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import InputError, UnsupportedError

# Room to indent, but bounded: a model that is denied what it wants to say will otherwise write spaces for ever.
_WHITESPACE = r"[ ]|\n[ \t]{0,40}"

_tries: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()


class Constraint:
    """Reasoning is left free, though it cannot end the reply: the schema applies from </think> on."""

    def __init__(
        self, tokenizer: Tokenizer, schema: Mapping[str, Any], *, logit_count: int, in_reasoning: bool = False
    ) -> None:
        try:
            text = json.dumps(schema, allow_nan=False)
            grammar = LLMatcher.grammar_from_json_schema(text, overrides={"whitespace_pattern": _WHITESPACE})
        except (TypeError, ValueError, RecursionError) as error:
            raise _bad_schema(str(error)) from None
        if tokenizer not in _tries:
            _tries[tokenizer] = _trie(tokenizer)
        self._tokenizer, self._trie = tokenizer, _tries[tokenizer]
        self._matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._logit_count = logit_count
        self._reasoning = Scanner([THINK_END]) if in_reasoning else None
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        """A flag for each logit. Stop tokens are allowed once the JSON is whole, and never before."""
        if self._reasoning:
            free = np.ones(self._logit_count, bool)
            free[[token for token in self._tokenizer.stop_ids if token < self._logit_count]] = False
            return free
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._logit_count, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if self._reasoning:
            _, end, rest = self._reasoning.feed(self._tokenizer.token_bytes(token).decode(errors="replace"))
            if end:
                self._reasoning = None
                self._matcher.try_consume_tokens(self._trie.greedy_tokenize(rest.lstrip()))
        elif token not in self._tokenizer.stop_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _bad_schema(self._matcher.get_error())


def _bad_schema(reason: str) -> InputError:
    return InputError(f"The JSON schema cannot be used: {one_line(reason)}. Correct or simplify it.")


class _Vocabulary:
    """A Tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # the trie holds this object, and must not keep its key alive
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.stop_ids)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the schema forces, such as a key."""
        ids: list[int] = self._tokenizer.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self.tokens.index(bytes([byte])) for byte in data]  # the tokenizer's normaliser changed it


def _trie(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.stop_ids:
        raise UnsupportedError("This model has no stop token, so it cannot follow a JSON schema. Use another model.")
    wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
    return LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids), slices=LLTokenizer.json_slices())
