"""Putting words in a model's mouth. Only the logits change: sampling, constraints and parsing are the real ones."""

import threading
from functools import cache

import mlx.core as mx
from support.tiny import TOKENS, write_tokenizer
from tokenizers import Tokenizer

from mlx_run.app.engine import passes
from mlx_run.app.engine.sampling import Sampler

END_OF_TURN = TOKENS.index("<|im_end|>")


class Script:
    """For the tiny models. Until `say` is called they speak for themselves."""

    def __init__(self, monkeypatch, folder):
        write_tokenizer(folder)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._answer = None
        self.prompts = []
        """The text of each prompt that the model has been given."""
        self.failure = None
        """Raised in the next pass."""
        self.gate = threading.Event()
        """Passes wait while this is clear."""
        self.gate.set()
        start, pick = Sampler.__init__, passes.pick

        def recording_start(sampler, options, prompt, *rest):
            sampler.prompt_text = self._tokenizer.decode(prompt, skip_special_tokens=False)
            self.prompts.append(sampler.prompt_text)
            start(sampler, options, prompt, *rest)

        def scripted_pick(ops, logits, replies):
            assert self.gate.wait(60)
            failure, self.failure = self.failure, None
            if failure:
                raise failure
            return pick(ops, self._logits(logits, replies), replies)

        monkeypatch.setattr(Sampler, "__init__", recording_start)
        monkeypatch.setattr(passes, "pick", scripted_pick)

    def say(self, text):
        """Every reply is this text and then the end of the turn. Returns its number of tokens."""
        self.answer(lambda prompt: text)
        return len(self._tokenizer.encode(text).ids)

    def answer(self, function):
        """Each reply is what `function` makes of its prompt."""
        self._answer = cache(lambda prompt: self._tokenizer.encode(function(prompt)).ids)

    def _logits(self, logits, replies):
        if self._answer is None:
            return logits
        rows = [(self._answer(each.sampler.prompt_text), place) for each in replies for place in each.places]
        wanted = [tokens[place] if place < len(tokens) else END_OF_TURN for tokens, place in rows]
        return logits + 100 * (mx.array(wanted)[:, None] == mx.arange(logits.shape[1]))
