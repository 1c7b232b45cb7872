"""Tells the sampler which tokens may come next: under a schema, in a call, and when reasoning has had its budget."""

import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlx_run.app.text.dialects.calls import heads
from mlx_run.app.text.dialects.dialect import GAP, Body, CallForm, is_telling, marks
from mlx_run.app.text.dialects.grammar import AFTER_REASONING, AT_START, IN_CALL, reply_grammar
from mlx_run.app.text.parsing import Expected
from mlx_run.app.text.schemas import bad_schema
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import InputError, UnsupportedError

Mask = NDArray[np.bool_]

_WINDOW = 256  # bytes of the reply in which a marker is looked for
_CALL_TAG = re.compile(r"[<\[].*(call|tool|action|func).*[>\]]", re.IGNORECASE)


class _Phase(Enum):
    OPENING = auto()
    """The reply may yet begin to reason."""
    REASONING = auto()
    ANSWER = auto()


class Constraint:
    """Reasoning is free. A schema or a required call binds the whole answer; a strict tool, a call once it opens."""

    def __init__(self, tokenizer: Tokenizer, expected: Expected, logit_count: int, budget: int | None = None) -> None:
        self._tokenizer, self._logit_count, self._budget = tokenizer, logit_count, budget
        dialect = expected.dialect
        self._start = "".join(marks(dialect.reasoning.start)).encode()
        self._end = _marker_pattern(dialect.reasoning.end)
        self._closing = dialect.reasoning.end
        self._binds_answer = expected.must_call or expected.answer is not None
        self._openings = self._openings_in_reasoning = _Openings({})
        self._vocabulary: _Vocabulary | None = None
        if self._binds_answer or expected.arguments:
            self._vocabulary = _vocabulary(tokenizer)
            tools = {name: {} for name in expected.tools} | {n: s.enforceable for n, s in expected.arguments.items()}
            answer = expected.answer and expected.answer.enforceable
            grammar = reply_grammar(dialect, answer, tools, may_answer=not expected.must_call)
            self._matcher = self._vocabulary.matcher(grammar)
            self._openings, self._openings_in_reasoning = _call_openings(dialect.forms, tuple(tools))
        self._is_matching = self._is_in_call = self._has_called = False
        self._forced: deque[int] = deque()
        self._tail = b""
        self._last_along: tuple[list[int], list[Mask | None]] = [], []  # a draft often grows by a token at a time
        self._phase = _Phase.REASONING if expected.in_reasoning else _Phase.OPENING
        if expected.is_past_reasoning:
            self._phase = _Phase.ANSWER
        if self._binds_answer and not expected.in_reasoning:
            said = "" if expected.must_call or not expected.said else dialect.answer_start + expected.said.lstrip()
            if not self._match(AFTER_REASONING if expected.is_past_reasoning else AT_START, said.encode()):
                raise InputError("The assistant's last message is not the start of what the schema allows. Remove it.")
        self._spend()

    def allowed(self) -> Mask | None:
        """A flag for each logit, or None if any token may come."""
        if self._forced:
            return np.arange(self._logit_count) == self._forced[0]
        if self._is_matching:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            return np.unpackbits(bits, count=self._logit_count, bitorder="little").view(np.bool_)
        if not self._binds_answer or self._has_called:
            return None
        free = np.ones(self._logit_count, bool)  # but reasoning may not end the reply
        free[[token for token in self._tokenizer.stop_ids if token < self._logit_count]] = False
        return free

    def along(self, draft: Sequence[int]) -> list[Mask | None]:
        """What `allowed` would give before each token of `draft`, and after the last. No state changes.

        The list stops short at a token that is not allowed, or at one that would change what applies.
        """
        earlier, known = self._last_along
        known = known if list(draft[: len(earlier)]) == earlier else known[:1]
        masks, tail, consumed = known[:1] or [self.allowed()], self._tail, 0
        for token in () if self._forced or self._phase is _Phase.OPENING else draft:
            if token in self._tokenizer.stop_ids or not (masks[-1] is None or masks[-1][token]):
                break
            if self._is_matching:
                consumed += self._matcher.consume_token(token)
                if self._is_in_call and self._matcher.is_accepting():
                    break
            else:
                tail = tail[-_WINDOW:] + self._tokenizer.token_bytes(token)
                is_spent = self._budget is not None and self._budget <= len(masks)
                if self._opening_in(tail) or (self._phase is _Phase.REASONING and (is_spent or self._end.search(tail))):
                    break
            masks += known[len(masks) : len(masks) + 1] or [self.allowed() if self._is_matching else masks[0]]
        if consumed:
            self._matcher.rollback(consumed)
        self._last_along = list(draft), masks.copy()
        return masks

    def advance(self, token: int) -> None:
        if token in self._tokenizer.stop_ids:
            return
        self._last_along = [], []
        if self._forced:
            self._forced.popleft()
        self._tail = self._tail[-_WINDOW:] + self._tokenizer.token_bytes(token)
        if self._is_matching:
            self._matcher.consume_token(token)
            self._check()
            if self._is_in_call and self._matcher.is_accepting():
                self._is_matching, self._is_in_call, self._has_called, self._tail = False, False, True, b""
        if self._phase is _Phase.OPENING:
            self._follow_opening()
        elif self._phase is _Phase.REASONING and self._budget is not None:
            self._budget -= 1
        if not self._is_matching:
            self._follow_markers()
        self._spend()

    def _spend(self) -> None:
        """Closes reasoning that has had its budget, though not inside a call or a character."""
        is_spent = self._phase is _Phase.REASONING and self._budget is not None and self._budget <= 0
        is_between_characters = not self._tail[-4:].decode(errors="replace").endswith("\ufffd")
        if is_spent and not self._is_matching and is_between_characters:
            self._budget = None
            self._forced.extend(self._tokenizer.encode_marker(self._closing))

    def _follow_opening(self) -> None:
        said = b"".join(self._tail.split())
        if said.startswith(self._start):
            self._phase, self._is_matching = _Phase.REASONING, False
        elif not self._start.startswith(said):
            self._phase = _Phase.ANSWER

    def _follow_markers(self) -> None:
        if self._phase is _Phase.REASONING and (end := self._end.search(self._tail)):
            self._phase, self._tail, self._has_called = _Phase.ANSWER, self._tail[end.end() :], False
            if self._binds_answer:
                self._forced.clear()
                self._match(AFTER_REASONING, self._tail)
                self._is_matching = True
                return
        if (opening := self._opening_in(self._tail)) is not None and not self._forced:
            self._is_in_call, self._tail = self._match(IN_CALL, opening), b""

    def _opening_in(self, text: bytes) -> bytes | None:
        return (self._openings_in_reasoning if self._phase is _Phase.REASONING else self._openings).find(text)

    def _match(self, part: str, said: bytes) -> bool:
        """Starts on a part of the grammar, of which the model has written `said`."""
        assert self._vocabulary
        tokens = self._vocabulary.spelled(part.encode() + said)
        self._matcher.reset()
        self._is_matching = self._matcher.try_consume_tokens(tokens) == len(tokens)
        return self._is_matching

    def _check(self) -> None:
        if self._matcher.is_error():
            raise bad_schema(self._matcher.get_error())


def _marker_pattern(marker: str) -> re.Pattern[bytes]:
    return re.compile(rb"\s*".join(re.escape(mark.encode()) for mark in marks(marker)))


@dataclass
class _Openings:
    """Texts that open a call, each with the start of the grammar's call that it stands for."""

    meanings: Mapping[str, str]
    _pattern: re.Pattern[bytes] = field(init=False)

    def __post_init__(self) -> None:
        self._pattern = re.compile(b"|".join(re.escape(text.encode()) for text in self.meanings) or b"(?!)")

    def find(self, text: bytes) -> bytes | None:
        """The call so far."""
        found = self._pattern.search(text)
        return self.meanings[found[0].decode()].encode() + text[found.end() :] if found else None


@lru_cache(maxsize=8)
def _call_openings(forms: tuple[CallForm, ...], names: tuple[str, ...]) -> tuple[_Openings, _Openings]:
    """In the answer, and in reasoning. Where a marker may be mere text, it takes a tool's name to open a call."""
    named, marked = {}, {}
    for form in forms:
        opening = form.opening.partition(GAP)[0].strip()
        is_envelope = form.body is Body.ENVELOPE
        before, after = (form.envelope.before_name, '"') if is_envelope else ("", "")
        named |= {text: text for name in names if (text := f"{form.opening.lstrip()}{before}{name}{after}") != name}
        for head in filter(lambda head: is_telling(head.marks), heads(form)):
            first = head.marks[0]
            start = max(opening.find(first), 0)
            end = start + len(first) if _CALL_TAG.fullmatch(first) else len(opening)
            if opening:
                marked[opening[start:end]] = opening[:end]
    return _Openings(marked or named), _Openings(named)


class _Vocabulary:
    """A Tokenizer in the shape that llguidance reads. The control tokens of the dialect's markers count as text."""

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

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise bad_schema(
                re.sub(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n(?s:.*)", "", matcher.get_error())
            )
        return matcher


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple) or hasattr(value, "__dataclass_fields__"):
        for inner in value if isinstance(value, tuple) else vars(value).values():
            yield from _strings(inner)


_vocabularies: weakref.WeakKeyDictionary[Tokenizer, _Vocabulary] = weakref.WeakKeyDictionary()


def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    if tokenizer not in _vocabularies:
        _vocabularies[tokenizer] = _Vocabulary(tokenizer)
    return _vocabularies[tokenizer]
