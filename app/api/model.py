"""A loaded model: the Python API."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_run.app.engine.forks import Encode, chat_forks
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import Fork
from mlx_run.app.engine.sampling import Sampler
from mlx_run.app.engine.scheduler import Engine
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Reply
from mlx_run.app.text.prompts.fitting import fit_chat
from mlx_run.app.text.replies.reading import reply_reader
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import ContextOverflowError, Error, InputError
from mlx_run.quant.buffers import clear_cache

Messages = Sequence[Mapping[str, Any]]

# Old turns are dropped to leave the reply this much room, or a quarter of the context if that is less.
REPLY_ROOM = 1024


class Model:
    """Made by `mlx_run.load`. Every method that generates takes the fields of `Options` as keywords."""

    def __init__(
        self,
        name: str,
        path: Path,
        tokenizer: Tokenizer,
        engine: Engine,
        context_length: int,
        defaults: Options,
        weight_bytes: int,
    ) -> None:
        self.name, self.path, self.tokenizer = name, path, tokenizer
        self.context_length, self.defaults, self.weight_bytes = context_length, defaults, weight_bytes
        self._open_engine: Engine | None = engine

    def __repr__(self) -> str:
        return f"<mlx_run.Model {self.name}>"

    @property
    def cache_bytes(self) -> int:
        """What running replies and the prefix cache hold."""
        return engine.cache_bytes if (engine := self._open_engine) else 0

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Reply:
        """Continue text or token ids as they are, with no chat template."""
        return self.stream(prompt, **options).finish()

    def stream(self, prompt: str | Sequence[int], **options: Any) -> Stream:
        ids = self.tokenizer.encode_prompt(prompt, limit=self.context_length) if isinstance(prompt, str) else prompt
        return self._start(ids, self.defaults.merged(**options))

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Answer a conversation, with the reasoning and the tool calls set apart from the text."""
        return self.stream_chat(messages, **options).finish()

    def stream_chat(self, messages: Messages, *, drop_old_turns: bool = True, **options: Any) -> Stream:
        """Also takes the fields of `ChatOptions`."""
        asked, options = ChatOptions.split(options)
        chosen, dropped = self.defaults.merged(**options), 0
        encode: Encode = partial(self.tokenizer.encode_chat, limit=self.context_length, **asked)
        if drop_old_turns:
            room = max(1, min(chosen.max_tokens or REPLY_ROOM, REPLY_ROOM, self.context_length // 4))
            ids, dropped = fit_chat(encode, messages, self.context_length - room)
        else:
            ids = encode(messages)
        forks = chat_forks(encode, messages, ids) if self._engine.takes_snapshots else {}
        stream = self._start(ids, chosen, ChatOptions(**asked), messages, forks)
        if not self.tokenizer.has_template:
            stream.reply.notices.append(f"{self.name} has no chat template, so it continues the text as it is.")
        if dropped:
            stream.reply.notices.append(
                f"Left out the {dropped} oldest messages to fit the context of {self.context_length:,} tokens."
            )
        return stream

    def infill(self, prefix: str, suffix: str, **options: Any) -> Reply:
        """Write what goes between two pieces of text."""
        return self.stream_infill(prefix, suffix, **options).finish()

    def stream_infill(self, prefix: str, suffix: str, **options: Any) -> Stream:
        ids = self.tokenizer.encode_infill(prefix, suffix, limit=self.context_length)
        return self._start(ids, self.defaults.merged(**options))

    def logits(self, ids: Sequence[int]) -> mx.array:
        """float32 [len(ids), vocabulary]: row i scores the token after ids[i]."""
        return mx.concatenate(list(self.logit_chunks(ids)))

    def logit_chunks(self, ids: Sequence[int], first: int = 0) -> Iterator[mx.array]:
        """The rows of `logits` from `first` on, a few hundred at a time."""
        return self._engine.logits(self._checked(ids, room=0), first)

    def step(self) -> None:
        """Run one pass for all open streams."""
        self._engine.step()

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._engine.forget()

    def close(self) -> None:
        """Cancel open streams and free the weights."""
        if self._open_engine:
            self._open_engine.close()
        self._open_engine = None
        clear_cache()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise Error(f"{self.name} has been closed; load it again.")
        return self._open_engine

    def _start(
        self,
        ids: Sequence[int],
        options: Options,
        chat: ChatOptions | None = None,
        messages: Messages = (),
        forks: Mapping[int, Fork] | None = None,
    ) -> Stream:
        engine, prompt = self._engine, self._checked(ids, room=1)
        parser, constraint = reply_reader(self.tokenizer, prompt, options, engine.vocab_size, chat, messages)
        sampler = Sampler(options, prompt, engine.vocab_size)
        room = self.context_length - len(prompt)
        return Stream(
            engine, Job(prompt, options, room, self.tokenizer.stop_ids, parser, sampler, constraint, forks or {})
        )

    def _checked(self, ids: Sequence[int], room: int) -> list[int]:
        if isinstance(ids, bytes | bytearray):  # they would pass for token ids
            raise InputError("A prompt is text or a list of token ids; decode bytes to text first.")
        try:
            checked = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError:
            raise InputError("A prompt is text or a list of token ids; for messages, call chat.") from None
        if not checked:
            raise InputError("The prompt is empty; give the model some text to start from.")
        engine = self._engine
        if len(checked) + room > self.context_length:
            can_grow = self.context_length < engine.context_length
            remedy = f" or load the model with a larger context (up to {engine.context_length})" * can_grow
            raise ContextOverflowError(
                f"The prompt has {len(checked)} tokens, but the context holds {self.context_length}"
                f"{', the reply included' * room}; shorten it{remedy}.",
                len(checked),
                self.context_length,
            )
        if (worst := max(checked) if min(checked) >= 0 else min(checked)) not in range(engine.vocab_size):
            raise InputError(f"Token {worst} is not among the model's {engine.vocab_size}, which start at 0.")
        return checked
