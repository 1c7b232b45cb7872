"""Writing a streamed reply."""

import sys
from collections.abc import Iterable
from typing import TextIO

from mlx_run.app.console.output import dimmed, notice, printable
from mlx_run.app.exchange.reply import Piece, Reply, Stats


def write_reply(
    pieces: Iterable[Piece], reply: Reply, *, max_tokens: int | None, own_limit: int | None = None, stats: bool
) -> None:
    """The text goes to standard output, and all else to standard error. `reply` fills as the pieces come.

    `max_tokens` is the user's limit, and `own_limit` the model's.
    """
    for line in reply.notices:
        notice(line)
    text, reasoning = _Writer(sys.stdout), _Writer(sys.stderr, dim=True)
    try:
        for piece in pieces:
            reasoning.write(piece.reasoning)
            if piece.text:
                reasoning.end_line()
                text.write(piece.text)
    finally:
        reasoning.end_line()
        if sys.stdout.isatty():
            text.end_line()
    is_cut = reply.finish_reason == "length" and reply.stats.reply_tokens != max_tokens
    if text.in_line and (is_cut or stats):
        print(file=sys.stderr)  # The two streams often end up in one place.
    if is_cut:
        count = reply.stats.reply_tokens
        cause = "-n raises the model's own limit" if count == own_limit else "the context is full"
        notice(f"The reply was cut after {count} tokens: {cause}.")
    if stats:
        notice(describe_stats(reply.stats, reply.peak_memory))


def describe_stats(stats: Stats, peak: int | None = None) -> str:
    from mlx_run.app.system.memory import format_bytes, peak_memory

    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    drafted = f" ({stats.drafted_tokens} drafted)" if stats.drafted_tokens else ""
    return (
        f"Prompt: {stats.prompt_tokens} tokens{cached}, {stats.prefill_rate:.1f} tok/s. "
        f"Reply: {stats.reply_tokens} tokens{drafted}, {stats.decode_rate:.1f} tok/s. "
        f"First token: {stats.first_token_seconds:.2f} s. Peak memory: {format_bytes(peak or peak_memory())}."
    )


class _Writer:
    """A pipe or a file gets the model's exact text; a terminal gets none of its control characters."""

    def __init__(self, stream: TextIO, *, dim: bool = False) -> None:
        self._stream = stream
        self._dim = dim
        self._terminal = stream.isatty()
        self.in_line = False

    def write(self, text: str) -> None:
        if text:
            self.in_line = not text.endswith("\n")
            if self._terminal:
                text = dimmed(printable(text), self._stream) if self._dim else printable(text)
            print(text, end="", file=self._stream, flush=True)

    def end_line(self) -> None:
        if self.in_line:
            self.write("\n")
