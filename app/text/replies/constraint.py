"""Tells the sampler which tokens may come next: under a schema, in a call, and when reasoning has had its budget."""

import re
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_run.app.text.dialects.dialect import marks
from mlx_run.app.text.dialects.grammar import AFTER_REASONING, AT_START, IN_CALL, reply_grammar
from mlx_run.app.text.dialects.openings import call_openings
from mlx_run.app.text.replies.parsing import Expected
from mlx_run.app.text.replies.trie import trie_of
from mlx_run.app.text.schemas import bad_schema
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import InputError

Mask = NDArray[np.bool_]

_WINDOW = 256  # bytes of the reply in which a marker is looked for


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
        self._end = re.compile(rb"\s*".join(re.escape(mark.encode()) for mark in marks(dialect.reasoning.end)))
        self._closing = dialect.reasoning.end
        self._binds_answer = expected.must_call or expected.answer is not None
        binds_calls = self._binds_answer or expected.arguments
        tools: dict[str, dict[str, Any]] = {name: {} for name in expected.tools if binds_calls}
        self._openings, self._openings_in_reasoning = call_openings(dialect.forms, tuple(tools))
        if tools or self._binds_answer:  # or else there is only a budget
            tools |= {name: schema.enforceable for name, schema in expected.arguments.items()}
            answer = None if expected.must_call or not expected.answer else expected.answer.enforceable
            self._trie = trie_of(tokenizer)
            self._matcher = self._trie.matcher(reply_grammar(dialect, answer, tools))
        self._is_matching = self._is_in_call = self._has_called = False
        self._forced: deque[int] = deque()
        self._tail = b""
        self._last_along: tuple[list[int], list[Mask | None]] = [], []  # a draft often grows by a token at a time
        self._phase = _Phase.REASONING if expected.in_reasoning else _Phase.OPENING
        if expected.is_past_reasoning:
            self._phase = _Phase.ANSWER
        # A model that is denied its words must not stray into reasoning by spelling out a marker that has a token.
        opener = tokenizer.encode_marker(marks(dialect.reasoning.start)[0]) if dialect.opens_reasoning else []
        self._opener = opener[0] if len(opener) == 1 and self._phase is _Phase.OPENING else None
        if self._binds_answer and not expected.in_reasoning:
            said = "" if expected.must_call or not expected.said else dialect.answer_start + expected.said.lstrip()
            self._is_matching = True
            may_spell = self._phase is _Phase.OPENING and self._opener is None
            if not self._start_on(AT_START if may_spell else AFTER_REASONING, said.encode()):
                raise InputError("The assistant's last message is not the start of what the schema allows. Remove it.")
        self._spend()

    def allowed(self) -> Mask | None:
        """A flag for each logit, or None if any token may come."""
        if self._forced:
            return np.equal(np.arange(self._logit_count), self._forced[0])
        if self._is_matching:
            mask = self._matched()
            if self._opener is not None:
                mask[self._opener] = True
            return mask
        if crossing := self._crossing(self._tail):
            said, tokens = crossing
            mask = np.ones(self._logit_count, bool)
            mask[tokens] = self._matched()[tokens] if self._start_on(IN_CALL, said) else True
            return mask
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
                if self._phase is _Phase.REASONING and (is_spent or self._end.search(tail)):
                    break
                if self._call_in(tail) or self._crossing(tail) or self._crossing(self._tail):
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
        if token == self._opener and self._is_matching:
            self._start_on(AT_START, b"")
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
        if said:
            self._opener = None

    def _follow_markers(self) -> None:
        if self._phase is _Phase.REASONING and (end := self._end.search(self._tail)):
            self._phase, self._tail, self._has_called = _Phase.ANSWER, self._tail[end.end() :], False
            if self._binds_answer:
                self._forced.clear()
                self._start_on(AFTER_REASONING, self._tail)
                self._is_matching = True
                return
        if (said := self._call_in(self._tail)) is not None and not self._forced:
            self._is_matching = self._is_in_call = self._start_on(IN_CALL, said)
            self._tail = b""

    def _call_in(self, text: bytes) -> bytes | None:
        return (self._openings_in_reasoning if self._phase is _Phase.REASONING else self._openings).call_in(text)

    def _crossing(self, text: bytes) -> tuple[bytes, list[int]] | None:
        """Inside an opening marker: the call so far, and the tokens that would end the marker and go on."""
        if self._phase is _Phase.REASONING or not (unfinished := self._openings.unfinished(text)):
            return None
        tokens = [token for token in self._trie.longer_than(unfinished[1]) if token < self._logit_count]
        return (unfinished[0], tokens) if tokens else None

    def _start_on(self, part: str, said: bytes) -> bool:
        """Whether `said` can begin that part of the grammar."""
        tokens = self._trie.spelled(part.encode() + said)
        self._matcher.reset()
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _matched(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._logit_count, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise bad_schema(self._matcher.get_error())
