"""Matching that ignores case and accents, and finds parts of words, so that it works for unspaced scripts too.

A search scans each message's distinct words. SQLite's full-text index is no use here: before version 3.42 it
keeps the words of deleted text until the whole index is rewritten.
"""

import re
import unicodedata
from bisect import bisect_right

ACCENTS = re.compile("[\u0300-\u036f]")
EXCERPT_BEFORE, EXCERPT_AFTER = 16, 36


def fold(text: str) -> str:
    return text.lower() if text.isascii() else ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())


def search_words(text: str) -> str:
    return " ".join(dict.fromkeys(fold(text).split()))


def excerpt(text: str, word: str) -> str:
    """One line around the first match of a folded word."""
    # Folding changes lengths, so look for the shortest prefix that folds to beyond the start of the match.
    position = bisect_right(range(len(text)), fold(text).find(word), key=lambda last: len(fold(text[: last + 1])))
    start, end = max(position - EXCERPT_BEFORE, 0), position + EXCERPT_AFTER
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
