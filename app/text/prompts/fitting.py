"""Fits a conversation into a budget of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from mlx_run.app.exchange.messages import Message, checked_messages
from mlx_run.errors import ContextOverflowError

_CHARACTERS_PER_TOKEN = 6  # generous, so that a conversation that fits is nearly always encoded just once


def fit_chat(
    encode: Callable[[Sequence[Message]], list[int]], messages: Sequence[Message], budget: int
) -> tuple[list[int], int]:
    """The prompt with the latest turns, at least half of those that would fit, and the number of messages dropped.

    A turn runs from one user message to the next. System messages stay, and so does the last turn, even over budget.
    """
    checked = checked_messages(messages)
    users = [place for place, message in enumerate(checked) if message["role"] == "user"]
    starts = [*reversed(users[1:]), 0]  # starts[n] keeps n turns before the last

    def kept(turns: int) -> list[dict[str, object]]:
        start = starts[turns]
        return [message for message in checked[:start] if message["role"] == "system"] + checked[start:]

    @cache
    def prompt(turns: int) -> list[int]:
        return encode(kept(turns))

    def overflows(turns: int) -> bool:
        try:
            return len(prompt(turns)) > budget
        except ContextOverflowError:
            return True

    # Search outwards from a guess, so that the work depends on the budget and not on the length of the history.
    lengths = [*accumulate(len(message["content"]) + _CHARACTERS_PER_TOKEN for message in reversed(checked))]
    guess = sum(lengths[-1 - start] <= budget * _CHARACTERS_PER_TOKEN for start in starts[1:])
    fitting, last = 0, len(starts) - 1
    while fitting < last and not overflows(guess):
        fitting, guess = guess, min(2 * guess + 1, last)
    fitting += bisect_left(range(fitting + 1, guess), True, key=overflows)
    if fitting < last:
        # Start at a turn where the text so far passes a multiple of `budget` characters. That turn stays the first
        # while the chat grows by some way, so the prefix cache goes on serving it.
        stretches = [(lengths[-1] - lengths[-1 - start]) // max(budget, 1) for start in starts]
        steady = (turns for turns in range(fitting, fitting // 2, -1) if stretches[turns] != stretches[turns + 1])
        fitting = next(steady, fitting)
    return prompt(fitting), len(checked) - len(kept(fitting))
