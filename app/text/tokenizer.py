"""One tokenizer for every model, whichever file it came from."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import normalizers, processors

from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.messages import Message, checked_messages, map_strings
from mlx_run.app.text.alphabet import SPACE_MARK, from_alphabet
from mlx_run.app.text.control import BREAK, Escaper, settle_control_tokens, stops_by_spelling
from mlx_run.app.text.dialects.dialect import Dialect
from mlx_run.app.text.dialects.known import PLAIN
from mlx_run.app.text.prompts.chat_template import ChatTemplate
from mlx_run.app.text.prompts.history import as_text
from mlx_run.app.text.prompts.template import start_renderer
from mlx_run.app.text.stretches import Stretches
from mlx_run.errors import ContextOverflowError, InputError, UnsupportedError
from mlx_run.quant.files.checkpoint import read_json

# Texts come one at a time, so a thread pool would only cost its start and a warning at every fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

MAX_CHARACTERS = 8_000_000
MAX_OPENINGS = 250_000

_ROOMY_TOKEN = 8  # characters: a conversation that fits seldom has as many, and so is not counted twice
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_INFILL_LAYOUTS = (
    "<fim_prefix> PREFIX <fim_suffix> SUFFIX <fim_middle>",
    "<fim-prefix> PREFIX <fim-suffix> SUFFIX <fim-middle>",
    "<|fim_prefix|> PREFIX <|fim_suffix|> SUFFIX <|fim_middle|>",
    "<|code_prefix|> PREFIX <|code_suffix|> SUFFIX <|code_middle|>",
    "<\uff5cfim▁begin\uff5c> PREFIX <\uff5cfim▁hole\uff5c> SUFFIX <\uff5cfim▁end\uff5c>",
    "▁<PRE> PREFIX ▁<SUF> SUFFIX ▁<MID>",
    "[SUFFIX] SUFFIX [PREFIX] PREFIX",
)


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self,
        backend: Backend,
        *,
        named_tokens: Mapping[str, str],
        add_bos: bool,
        stop_ids: Iterable[int],
        templates: Mapping[str, str],
    ) -> None:
        """`named_tokens` are the spellings that templates know as `bos_token` and so on.

        `templates` holds the chat template as "default", and perhaps another as "tool_use".
        """
        self._templates = dict(templates)
        if self.has_template:
            start_renderer()
        self._backend = backend
        self._named_tokens = dict(named_tokens)
        self._is_byte_level = _is_byte_level(backend)
        self.size: int = max(backend.get_vocab_size(), max(backend.get_added_tokens_decoder(), default=0) + 1)

        bos, eos = (backend.token_to_id(named_tokens.get(name, "")) for name in ("bos_token", "eos_token"))
        self._bos: list[int] = [bos] if add_bos and bos is not None else []
        declared = {token for token in (*stop_ids, eos) if token is not None and 0 <= token < self.size}
        self._controls = settle_control_tokens(backend, {*declared, *self._bos})
        self._added = backend.get_added_tokens_decoder()
        markup = (token.content for token in self._added.values() if token.content not in self._controls)
        self._escaper = Escaper(self._controls, markup, self._templates.values())
        self._infill_layout = self._find_infill_layout()
        self.control_ids = frozenset(self._controls.values())
        self.stop_ids = frozenset(declared | stops_by_spelling(self._controls, can_infill=self.can_infill))
        spellings = {token.content for token in self._added.values()}
        stops = [self._added[token] for token in self.stop_ids if token in self._added]
        self._template = ChatTemplate(self._templates, self._named_tokens, spellings, [stop.content for stop in stops])
        ends = [stop.content for stop in stops if not (stop.lstrip or stop.single_word or stop.normalized)]
        self._stretches = Stretches(
            partial(_ids, backend), [end for end in ends if sum(end in spelling for spelling in spellings) == 1]
        )

        self._normalizer = backend.normalizer
        mend = normalizers.Replace(BREAK, "")
        backend.normalizer = mend if self._normalizer is None else normalizers.Sequence([mend, self._normalizer])

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    @property
    def dialect(self) -> Dialect:
        """How the model writes its reasoning and its calls."""
        return self._template.dialect if self.has_template else PLAIN

    @property
    def takes_tools(self) -> bool:
        """Whether the template has a place for tools. If not, they go into the system message."""
        return self.has_template and self._template.takes_tools

    @property
    def reasons(self) -> bool:
        return self.dialect.reasons

    @property
    def can_infill(self) -> bool:
        return bool(self._infill_layout)

    @cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before a text, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self.encode("a"))).startswith(b" ")

    def encode(self, text: str) -> list[int]:
        """Plain text: no BOS is added, and a control token's spelling stays text."""
        return self._plain(text, None)

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text that goes on from other text, and so gets no space before it."""
        return self._continuation(text, None)

    def encode_marker(self, text: str) -> list[int]:
        """Text of the template's own that goes on from other text: control spellings become their tokens."""
        return _ids(self._backend, text)

    def encode_prompt(self, text: str, *, limit: int | None = None) -> list[int]:
        """A raw prompt: control spellings become their tokens, and it starts with one BOS if the model wants one.

        Here and below, a prompt far over `limit` tokens raises ContextOverflowError before it is all read.
        """
        ids = self._stretches.ids(_checked(text), limit)
        return ids if ids[:1] == self._bos else self._bos + ids

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None, **options: Any) -> list[int]:
        """The prompt for the assistant's next turn. `options` are the fields of `ChatOptions`.

        Only the template can write a control token. Without one it is the messages' plain text, a paragraph each.
        """
        chat, checked = ChatOptions(**options), checked_messages(messages)
        if not self.has_template:
            if chat.offered_tools:
                raise InputError("This model has no chat template, so it cannot use tools. Leave them out.")
            return self._bos + self._plain("\n\n".join(map(as_text, checked)), limit)
        self._check_size(checked, chat.offered_tools, limit)
        given = map_strings(self._for_template, [checked, chat.offered_tools, chat.template_arguments or {}])
        return self.encode_prompt(
            self._template.prompt(*given, think=chat.thinks, effort=chat.reasoning_effort), limit=limit
        )

    def encode_infill(self, prefix: str, suffix: str, *, limit: int | None = None) -> list[int]:
        """The prompt for the text between `prefix` and `suffix`, which are both plain text."""
        if not self.can_infill:
            raise UnsupportedError("This model has no fill-in-the-middle tokens. Use a code model, such as starcoder.")
        texts = {"PREFIX": self._plain(prefix, limit), "SUFFIX": self._continuation(suffix, limit)}
        parts = (texts[part] if part in texts else [self._controls[part]] for part in self._infill_layout)
        return self._bos + [token for part in parts for token in part]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with control tokens spelled out."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def token_bytes(self, token: int) -> bytes:
        """Perhaps only part of a character. Empty for an id beyond the vocabulary, as a model's padding rows are."""
        spelling: str = (self._backend.id_to_token(token) if 0 <= token < self.size else None) or ""
        if token in self.control_ids:
            return spelling.encode()
        if self._is_byte_level:
            return spelling.encode() if token in self._added else from_alphabet(spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that transformers reads, and sets the stop tokens in generation_config.json."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        saved = Backend.from_str(self._backend.to_str())
        saved.normalizer = self._normalizer
        bos = [{"id": "bos", "ids": self._bos, "tokens": [self._named_tokens["bos_token"]]}] if self._bos else []
        saved.post_processor = processors.TemplateProcessing("bos $A", special_tokens=bos) if bos else None
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "add_bos_token": bool(self._bos),
            **self._named_tokens,
        }
        if len(self._templates) > 1:
            config["chat_template"] = [{"name": name, "template": text} for name, text in self._templates.items()]
        elif self.has_template:
            config["chat_template"] = self._templates["default"]
        generation = folder / "generation_config.json"
        settings = (read_json(generation) if generation.exists() else {}) | {"eos_token_id": sorted(self.stop_ids)}
        (folder / "tokenizer.json").write_text(saved.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")
        generation.write_text(json.dumps(settings, indent=2), "utf-8")

    def _check_size(self, messages: Sequence[Message], tools: Sequence[Message], limit: int | None) -> None:
        """Escaping and rendering take time and memory too, so what cannot fit is refused before them."""
        texts = [message["content"] for message in messages]
        texts += (str(message["tool_calls"]) for message in messages if "tool_calls" in message)
        texts += (str(tool["function"]) for tool in tools)
        _check_length(sum(map(len, texts)))
        text = _checked("\n".join(texts))
        size = len(text) + len(BREAK) * (self._escaper.count_openings(text) + len(messages))
        if limit is not None and size > _ROOMY_TOKEN * limit:
            self._stretches.check(text, len(messages), limit)

    def _for_template(self, text: str) -> str:
        if (count := self._escaper.count_openings(_checked(text))) > MAX_OPENINGS:
            raise ContextOverflowError(
                f"A message has {count:,} characters that could open a control token, such as <; "
                f"the limit is {MAX_OPENINGS:,}. Shorten it."
            )
        return self._escaper.for_template(text)

    def _plain(self, text: str, limit: int | None) -> list[int]:
        if limit is not None:
            self._stretches.check(_checked(text), 0, limit)
        return _ids(self._backend, self._escaper.plain(_checked(text)))

    def _continuation(self, text: str, limit: int | None) -> list[int]:
        if not self.adds_space:
            return self._plain(text, limit)
        loner = "☺"  # takes the space, and merges with nothing after it
        return self._plain(loner + _checked(text), limit)[len(self.encode(loner)) :]

    def _find_infill_layout(self) -> list[str]:
        for parts in map(str.split, _INFILL_LAYOUTS):
            if all(part in self._controls or part in ("PREFIX", "SUFFIX") for part in parts):
                return parts
        return []


def _ids(backend: Backend, text: str) -> list[int]:
    # The batch call skips the offsets and releases the GIL.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ContextOverflowError(f"The text has {length:,} characters; the limit is {MAX_CHARACTERS:,}. Shorten it.")


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"Text must be a string, not {type(text).__name__}.")
    _check_length(len(text))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not a character. "
            "Give it as valid UTF-8."
        ) from None
    return text


def _is_byte_level(backend: Backend) -> bool:
    """Else the tokens are spelled as SentencePiece's are."""
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "none"}
    steps = {step["type"] for step in decoder.get("decoders", [decoder])}
    if not steps & {"ByteLevel", "ByteFallback", "Metaspace", "Replace"}:
        raise UnsupportedError(
            f"This tokenizer's decoder ({', '.join(sorted(steps))}) is neither byte-level nor SentencePiece. "
            "Choose another model."
        )
    return "ByteLevel" in steps
