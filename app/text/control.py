"""Control tokens: which they are, which end a reply, and how users' text is kept from spelling one."""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

# Many files type these as ordinary tokens, and then a user's "<|end|>" would end the turn.
CONTROL_SPELLING = re.compile(
    r"<[|\uff5c][\w▁/:.-]+[|\uff5c]>|<fim[-_][a-z]+>|▁<(PRE|SUF|MID|EOT)>|<(start|end)_of_turn>|\[gMASK]|<sop>|\[PAD\d+]"
)
# Replies are parsed by these, so they are text even where a file types them as control tokens.
_REPLY_MARKUP = re.compile(r"</?(think|tool_call|arg_key|arg_value)>")

_ENDINGS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|im_end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "▁<EOT>",
}
_FILE_ENDINGS = {"<file_sep>", "<|file_sep|>", "<|file_separator|>"}

# Breaks a spelling until the normaliser, which runs after control tokens are found, takes it out again.
# Digits pass unchanged through a template's `tojson`, `trim` and `lower`; random ones are in nobody's text.
BREAK = f"{int.from_bytes(os.urandom(7)):017d}"


def settle_control_tokens(backend: Backend, declared: Collection[int]) -> dict[str, int]:
    """Corrects the flags of the added tokens and returns the control tokens. `declared` are BOS and the stop tokens."""
    added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
    pairs_sentences = any(token.content == "<s>" and token.special for token in added.values())
    controls, corrected = {}, []
    for token_id, token in added.items():
        text = token.content
        claimed = token.special or token_id in declared or (pairs_sentences and text == "</s>")
        is_control = bool(claimed or CONTROL_SPELLING.fullmatch(text)) and _can_be_control(text)
        if is_control:
            controls[text] = token_id
        if is_control != token.special or (is_control and token.normalized):
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
            corrected.append(AddedToken(text, special=is_control, normalized=False, **flags))
    backend.add_tokens(corrected)
    return controls


def _can_be_control(text: str) -> bool:
    return len(text.strip()) > 1 and not _REPLY_MARKUP.fullmatch(text)


def stops_by_spelling(controls: dict[str, int], *, can_infill: bool) -> set[int]:
    endings = _ENDINGS | _FILE_ENDINGS if can_infill else set(_ENDINGS)
    if "<|observation|>" in controls:  # GLM ends its turn by opening the next one
        endings |= {"<|user|>", "<|observation|>"}
    if "<|channel|>" in controls:  # gpt-oss writes <|end|> between the parts of one reply
        endings.remove("<|end|>")
    return {controls[text] for text in endings if text in controls}


class Escaper:
    """Puts BREAK into every control spelling in a text, and into one that the text leaves unfinished."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings: list[str] = []  # sorted, and none begins with another, so bisection finds a match
        for spelling in sorted(spellings):
            if not (self._spellings and spelling.startswith(self._spellings[-1])):
                self._spellings.append(spelling)
        self._longest = max(map(len, self._spellings), default=0)
        self._opening = re.compile("|".join({re.escape(text[0]) for text in self._spellings}) or "(?!)")

    def __call__(self, text: str) -> str:
        end = len(text.rstrip())  # a template may trim the text and join it to the next

        def escape(opening: re.Match[str]) -> str:
            ahead = text[opening.start() : opening.start() + self._longest]
            place = bisect_right(self._spellings, ahead)
            whole = place > 0 and ahead.startswith(self._spellings[place - 1])
            return opening[0] + BREAK if whole or self._begins(ahead, end - opening.start()) else opening[0]

        return self._opening.sub(escape, text)

    def _begins(self, ahead: str, length: int) -> bool:
        if not 0 < length < self._longest:
            return False
        place = bisect_right(self._spellings, ahead[:length])
        return place < len(self._spellings) and self._spellings[place].startswith(ahead[:length])
