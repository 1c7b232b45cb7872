"""A model whose replies a test writes, piece by piece, for what no trained model can be relied on to say."""

import queue
import time
from collections import deque

from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, Reply, Stats


class PuppetStream:
    def __init__(self, messages, options):
        self.messages, self.options = messages, options
        self.reply = Reply(stats=Stats(prompt_tokens=30))
        self.done = False
        self._pending = deque()

    def say(self, text="", reasoning=""):
        self._pending.append(Piece(text, reasoning))
        return self

    def end(self, outcome="stop"):
        """`outcome` is a finish reason or an exception."""
        self._pending.append(outcome)

    def cancel(self):
        self.end("cancelled")

    def poll(self):
        pieces = []
        while self._pending and isinstance(self._pending[0], Piece):
            pieces.append(self._pending.popleft())
            self.reply.stats.reply_tokens += 1
            self.reply.stats.decode_seconds += 0.02
        if not pieces and self._pending and not isinstance(outcome := self._pending[0], Piece):
            if isinstance(outcome, Exception):
                raise outcome
            self.reply.finish_reason, self.done = outcome, True
        return pieces


class Puppet:
    name = "puppet"
    tokenizer = None
    context_length = 4096
    defaults = Options()

    def __init__(self):
        self.refusal = None
        self._streams = queue.SimpleQueue()

    def asked(self):
        """Waits for the next request, and returns its stream."""
        return self._streams.get(timeout=30)

    def stream_chat(self, messages, *, progress, **options):
        if self.refusal:
            raise self.refusal
        self._streams.put(stream := PuppetStream(messages, options))
        return stream

    def step(self):
        time.sleep(0.005)

    def close(self):
        pass
