"""Drafts that a test can count on, whatever the machine's load."""

import numpy as np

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


def always_right(tensors):
    """The layers add nothing, so a token alone decides the next; and the head passes that token's embedding on."""
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            values[:] = 0
        elif name.endswith(("mtp.fc.weight", "eh_proj.weight")):
            values[:] = np.eye(*values.shape)
        elif name.endswith(("mtp.norm.weight", "shared_head.norm.weight")):
            values[:] = tensors["model.norm.weight"]
        elif name.endswith(("norm_embedding.weight", "enorm.weight")):
            values[:] = 1
