"""Turns a reply's tokens, one at a time, into reasoning, answer and tool calls."""

import codecs
from collections.abc import Sequence
from enum import Enum, auto

from mlx_run.app.exchange.messages import Tool
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.text.scanning import THINK_END, THINK_START, Scanner, Trimmer
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.app.text.tool_calls import CallExtractor

_PROMPT_TAIL = 16  # tokens: enough for "<think>" and some line breaks, even byte by byte


class ReplyParser:
    """Text passes four stages: UTF-8 decoding, reasoning, stop strings (in the answer only) and tool calls."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        chat: bool,
        tools: Sequence[Tool] | None = None,
    ) -> None:
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = chat and tokenizer.adds_space
        opened = chat and tokenizer.decode(prompt_ids[-_PROMPT_TAIL:]).rstrip().endswith(THINK_START)
        self._splitter = ReasoningSplitter(Phase.REASONING if opened else Phase.OPENING if chat else Phase.ANSWER)
        self._stops = Scanner(stop)
        self._calls = CallExtractor(tools) if tools else None

    @property
    def in_reasoning(self) -> bool:
        return self._splitter.phase is Phase.REASONING

    def feed(self, token: int) -> Piece:
        if self.stop_string is not None or token in self._tokenizer.control_ids:
            return Piece()
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        return self._piece(*self._splitter.feed(text), last=False)

    def finish(self) -> Piece:
        """What was held back. The bytes of a character that the reply cut in half are dropped."""
        return self._piece(*self._splitter.flush(), last=True)

    def _piece(self, reasoning: str, answer: str, *, last: bool) -> Piece:
        answer, stop, _ = self._stops.feed(answer)
        self.stop_string = self.stop_string or stop
        if last:
            answer += self._stops.flush()
        if not self._calls:
            return Piece(text=answer, reasoning=reasoning)
        answer, calls = self._calls.feed(answer)
        if last:
            answer += self._calls.flush()
        return Piece(text=answer, reasoning=reasoning, tool_calls=tuple(calls))


class Phase(Enum):
    OPENING = auto()
    """The reply may yet begin with <think>."""
    REASONING = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Separates a leading <think> block from the answer, and drops the whitespace next to its tags."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._after_tag = phase is Phase.REASONING
        self._blank = Trimmer()
        self._opening = ""
        self._end = Scanner([THINK_END])

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that `text` makes certain."""
        reasoning = ""
        if self.phase is Phase.OPENING:
            text = self._open(text)
        if self.phase is Phase.REASONING:
            reasoning, end, text = self._end.feed(text)
            reasoning = self._blank.feed(self._trim_start(reasoning))
            if end:
                self.phase, self._after_tag = Phase.ANSWER, True
        return reasoning, self._trim_start(text)

    def flush(self) -> tuple[str, str]:
        if self.phase is Phase.OPENING:
            return "", self._give_up_opening()
        return self._blank.feed(self._end.flush()), ""

    def _open(self, text: str) -> str:
        if not self._opening:
            body = text.lstrip()
            self._blank.feed(text[: len(text) - len(body)])
            text = body
        self._opening += text
        if self._opening.startswith(THINK_START):
            self.phase, self._after_tag = Phase.REASONING, True
            self._blank.flush()
            return self._opening.removeprefix(THINK_START)
        return "" if THINK_START.startswith(self._opening) else self._give_up_opening()

    def _give_up_opening(self) -> str:
        self.phase = Phase.ANSWER
        return self._blank.flush() + self._opening

    def _trim_start(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
