"""Drafts from the text so far: it may go on as it did where its last tokens have been before."""

import sys
from collections.abc import Sequence

from mlx_run.app.engine.drafting.source import MAX_DRAFTED, Draft, Kind, Source
from mlx_run.app.engine.job import Job

_MATCHES = {length: Kind(f"after {length}", chance) for length, chance in {2: 0.25, 4: 0.5, 8: 0.75, 16: 0.9}.items()}
_AFTER = [_MATCHES[max(each for each in _MATCHES if each <= max(length, 2))] for length in range(16 + MAX_DRAFTED)]


class TextSource(Source):
    def __init__(self) -> None:
        self._texts: dict[Job, str] = {}  # a letter for each token, so that `rfind` can do the searching

    def outlook(self, job: Job) -> Sequence[Kind]:
        place, matched = self._continuation(job)
        return _AFTER[matched : matched + min(MAX_DRAFTED, len(job.tokens) - place)] if matched else ()

    def extend(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            place, _ = self._continuation(draft.job)
            draft.guesses, draft.kinds = draft.job.tokens[place : place + len(draft.outlook)], list(draft.outlook)

    def release(self, job: Job) -> None:
        self._texts.pop(job, None)

    def _continuation(self, job: Job) -> tuple[int, int]:
        """Where the text went on after the latest earlier place at which it ended as now, and how much matched."""
        text = self._texts.get(job, "")
        text = self._texts[job] = text + "".join([chr(token % sys.maxunicode) for token in job.tokens[len(text) :]])
        place = matched = 0
        for length in _MATCHES:
            if (found := text.rfind(text[-length:], 0, place or len(text) - 1)) < 0:
                break
            place, matched = found + length, length
        return place, matched
