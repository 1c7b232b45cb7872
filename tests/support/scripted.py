"""Putting words in a model's mouth. Only the logits change: sampling, constraints and parsing are the real ones."""

import threading

import mlx.core as mx
from support.tiny import TOKENS, write_tokenizer
from tokenizers import Tokenizer

from mlx_run.app.engine.sampling import Sampler

END_OF_TURN = TOKENS.index("<|im_end|>")


class Script:
    """For the tiny models. Until `say` is called they speak for themselves."""

    def __init__(self, monkeypatch, folder):
        write_tokenizer(folder)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokens = None
        self.prompts = []
        """The text of each prompt that the model has been given."""
        self.failure = None
        """Raised in the next pass."""
        self.gate = threading.Event()
        """Passes wait while this is clear."""
        self.gate.set()
        start, pick = Sampler.__init__, Sampler.pick

        def recording_start(sampler, ops, options, prompt, *rest):
            self.prompts.append(self._tokenizer.decode(prompt, skip_special_tokens=False))
            start(sampler, ops, options, prompt, *rest)

        def scripted_pick(sampler, logits, place, *rest):
            assert self.gate.wait(60)
            failure, self.failure = self.failure, None
            if failure:
                raise failure
            return pick(sampler, self._logits(logits, place), place, *rest)

        monkeypatch.setattr(Sampler, "__init__", recording_start)
        monkeypatch.setattr(Sampler, "pick", scripted_pick)

    def say(self, text):
        """Every reply is this text and then the end of the turn. Returns its number of tokens."""
        self._tokens = self._tokenizer.encode(text).ids
        return len(self._tokens)

    def _logits(self, logits, place):
        if self._tokens is None:
            return logits
        rows, size = logits.shape
        wanted = (self._tokens[place : place + rows] + [END_OF_TURN] * rows)[:rows]
        return logits + 100 * (mx.array(wanted)[:, None] == mx.arange(size))
