"""Run by each rank and by the test: replies that chunk, draft, batch, share prefixes and change length class."""

import json
import sys

import numpy as np

import mlx_run


def replies(path):
    model = mlx_run.load(path, dtype="float32")
    prompt = np.random.default_rng(0).integers(6, 264, 600).tolist()
    options = {"max_tokens": 14, "seed": 1, "ignore_eos": True}
    tokens = [model.generate(ids, **options).tokens for ids in (prompt, prompt[:58], [*prompt[:30], 7], prompt[:58])]
    model._engine.network.ops.groups_exactly = False  # so that the clock has no say in the drafts
    drafted = model.generate(prompt[:30], **options | {"max_tokens": 30, "logit_bias": {7: 20, 8: 20}, "logprobs": 0})
    tokens += [drafted.tokens, [drafted.stats.drafted_tokens, round(drafted.logprobs[-1].logprob, 3)]]
    streams = [model.stream(prompt[start : start + 9], **options) for start in (100, 200)]
    return tokens + [stream.finish().tokens for stream in streams]


if __name__ == "__main__":
    print(json.dumps(replies(sys.argv[1])))
