"""Drafts that a test can count on, whatever the machine's load."""

from mlx_run.app.engine.drafting.source import Kind
from mlx_run.app.engine.drafting.text import TextSource


def untimed(model):
    """Its seeded replies choose their drafts by estimated costs, as on a GPU, and not by the clock."""
    model._engine.network.ops.groups_exactly = False
    return model


def partly_right(monkeypatch, *truths):
    """In place of drafts from the text: up to three tokens of one of these sequences, then up to two wrong ones."""

    def guesses(job):
        length = len(job.tokens)
        truth = next((each for each in truths if each[:length] == job.tokens), [])
        return truth[length : length + length % 4] + [9, 9][: length % 3]

    def extend(source, drafts):
        for draft in drafts:
            draft.guesses, draft.kinds = guesses(draft.job)[: len(draft.outlook)], list(draft.outlook)

    # A new kind each time, so that nothing is learnt.
    monkeypatch.setattr(TextSource, "outlook", lambda _, job: [Kind(str(job.tokens), 1.0)] * len(guesses(job)))
    monkeypatch.setattr(TextSource, "extend", extend)
