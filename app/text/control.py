"""Control tokens: which they are, which end a reply, and how users' text is kept from spelling one."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

# Many files type these as ordinary tokens, and then a user's "<|end|>" would end the turn.
CONTROL_SPELLING = re.compile(
    r"<[|\uff5c][\w▁/:.-]+[|\uff5c]>|<fim[-_][a-z]+>|▁<(PRE|SUF|MID|EOT)>|<(start|end)_of_turn>|\[gMASK]|<sop>|\[PAD\d+]"
    r"|<\|(turn|tool_response)>|<turn\|>"
)
# Replies are parsed by these, so they are text even where a file types them as control tokens.
_REPLY_MARKUP = re.compile(r"</?(think|tool_call|arg_key|arg_value)>")
# In a template's source: </think>, [TOOL_CALLS], or the beginning of one at the end of a string.
_TAG = re.compile(r"""[<\[][^<>\[\]\s'"]+[>\]]?""")

_ENDINGS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|im_end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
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
    if controls.keys() & {"<|channel|>", "<|calls|>"}:  # gpt-oss and Solar write <|end|> between the parts of one reply
        endings.remove("<|end|>")
    return {controls[text] for text in endings if text in controls}


class Escaper:
    """Puts BREAK into users' text, after the character that opens what is, or could become, a control spelling."""

    def __init__(self, spellings: Collection[str], markup: Iterable[str], templates: Iterable[str]) -> None:
        """`markup` is the added tokens that are text. A break in one would make it several tokens."""
        self._spellings = _Words(spellings)
        self._openings = {text[0] for text in spellings}
        self._opening = re.compile("|".join(map(re.escape, self._openings)) or "(?!)")
        tags = {text[opening.start() :] for text in markup for opening in self._opening.finditer(text)}
        tags.update(tag for template in templates for tag in _TAG.findall(template))
        self._tags = _Words([tag for tag in tags if tag[1:] and not self._spellings.has_beginning(tag)])

    def count_openings(self, text: str) -> int:
        return sum(map(text.count, self._openings))

    def plain(self, text: str) -> str:
        """For text that is tokenized as it stands."""
        return self._break(text, lambda at: self._spellings.starts_at(text, at))

    def for_template(self, text: str) -> str:
        """A template may trim, cut and join text into any spelling, so only tags that it may look for stay whole."""
        return self._break(text, lambda at: self._spellings.starts_at(text, at) or not self._tags.starts_at(text, at))

    def _break(self, text: str, is_unsafe: Callable[[int], bool]) -> str:
        return self._opening.sub(lambda opening: opening[0] + BREAK * is_unsafe(opening.start()), text)


class _Words:
    def __init__(self, words: Iterable[str]) -> None:
        self._words: list[str] = []  # sorted, and none begins with another, so bisection finds a match
        for word in sorted(words):
            if not (self._words and word.startswith(self._words[-1])):
                self._words.append(word)
        self._longest = max(map(len, self._words), default=0)

    def starts_at(self, text: str, start: int) -> bool:
        ahead = text[start : start + self._longest]
        place = bisect_right(self._words, ahead)
        return place > 0 and ahead.startswith(self._words[place - 1])

    def has_beginning(self, beginning: str) -> bool:
        place = bisect_left(self._words, beginning)
        return place < len(self._words) and self._words[place].startswith(beginning)
