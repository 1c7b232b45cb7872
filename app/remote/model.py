"""What stands in for a `Model` that a server holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from mlx_run import errors
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.library.resolve import ResolvedModel
from mlx_run.app.remote.sockets import Json, Link
from mlx_run.progress import Progress, silent

if TYPE_CHECKING:
    from mlx_run.app.api.model import Model
    from mlx_run.app.engine.stream import Stream

AnyModel: TypeAlias = "Model | RemoteModel"
AnyStream: TypeAlias = "Stream | RemoteStream"

GONE = "The server that held the model has ended. Ask again."


class RemoteStream(Iterator[Piece]):
    """As `Stream`, for the text and the reasoning, which are all that commands show."""

    def __init__(self, link: Link, call: Json, progress: Progress) -> None:
        self.reply = Reply()
        self._link, self._progress, self._has_ended = link, progress, False
        self._is_cancelled = False
        try:
            self.opening = self._heard(link.ask(call, patient=True))
        except BaseException:
            link.close()
            raise

    def __next__(self) -> Piece:
        try:
            piece = None if self._has_ended else self._heard(self._link.receive()).get("piece")
        except OSError:
            self._has_ended, piece = True, None
            if not self._is_cancelled:
                raise errors.Error(GONE) from None
            self.reply.finish_reason = "cancelled"
        if piece is None:
            raise StopIteration
        self.reply.text += piece["text"]
        self.reply.reasoning += piece["reasoning"]
        self.reply.tokens += piece["tokens"]
        return Piece(piece["text"], piece["reasoning"], tokens=tuple(piece["tokens"]))

    def cancel(self) -> None:
        self._is_cancelled = True
        self._link.fall_silent()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._link.close()

    def _heard(self, message: Json) -> Json:
        while "progress" in message:
            self._progress(*message["progress"])
            message = self._link.receive()
        vars(self.reply).update(message.get("reply", {}))
        vars(self.reply.stats).update(message.get("stats", {}))
        self._has_ended = "end" in message
        if error := message.get("error"):
            raise getattr(errors, error["kind"], errors.Error)(error["message"])
        return message


class RemoteModel:
    """It holds nothing: each reply finds a server anew, and once there is none, the model is loaded here."""

    def __init__(
        self, found: ResolvedModel, facts: Json, find: Callable[[], Link | None], load: Callable[[Progress], "Model"]
    ) -> None:
        self.name, self.path = found.name, found.path
        self.context_length: int = facts["context_length"]
        self.defaults = Options().merged(**facts["defaults"])
        self._find, self._load = find, load
        self._local: Model | None = None

    def stream(self, prompt: str, **options: Any) -> "AnyStream":
        return self._start("stream", prompt, **options)

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> "AnyStream":
        return self._start("stream_chat", messages, **options)

    def stream_infill(self, prefix: str, suffix: str, **options: Any) -> "AnyStream":
        return self._start("stream_infill", prefix, suffix, **options)

    def close(self) -> None:
        if self._local:
            self._local.close()

    def _start(self, method: str, *arguments: Any, progress: Progress = silent, **options: Any) -> "AnyStream":
        if not self._local and (link := self._find()):
            try:
                return RemoteStream(link, {"method": method, "arguments": arguments, "options": options}, progress)
            except OSError:
                pass  # It ended before the reply began.
        self._local = self._local or self._load(progress)
        stream: Stream = getattr(self._local, method)(*arguments, progress=progress, **options)
        return stream
