"""What a conversation starts with, and how it names its model."""

from pathlib import Path

from mlx_run.app.chat.conversation import Conversation, with_options
from mlx_run.app.chat.store import History
from mlx_run.app.library.aliases import aliases
from mlx_run.app.library.files import exists
from mlx_run.app.library.resolve import local_path
from mlx_run.app.library.stores import find_stored
from mlx_run.app.system.settings import Setting
from mlx_run.errors import InputError, ModelNotFoundError

SYSTEM: Setting[str] = Setting("chat_system", "", lambda value: isinstance(value, str))
TEMPERATURE: Setting[float | None] = Setting("chat_temperature", None, lambda value: type(value) in (int, float))


def new_conversation() -> Conversation:
    return Conversation(system=SYSTEM.get(), options=with_options({}, {"temperature": TEMPERATURE.get()}))


def latest_conversation() -> Conversation:
    if (conversation := History().latest()) is None:
        raise InputError("There is no conversation to continue yet: `mlx-run chat` starts one.")
    return conversation


def set_defaults(system: str, temperature: float | None) -> None:
    SYSTEM.set(system)
    TEMPERATURE.set(temperature)


def model_ref(name: str, path: Path) -> str:
    """What leads to the same model later, from any folder: its name if it is listed under that, or else its path."""
    stored = find_stored(name)
    return unaliased(name) if stored and stored.path.absolute() == path.absolute() else str(path.absolute())


def unaliased(name: str) -> str:
    """An alias may be removed, or given to another model."""
    return alias.model if (alias := aliases().get(name)) else name


def own_name(conversation: Conversation, last_used: str = "") -> str:
    """Its model, under the alias that was last used for as long as that names it: an alias may have a draft model."""
    used = last_used or next((message.model for message in reversed(conversation.messages) if message.model), "")
    return used if unaliased(used) == conversation.model else conversation.model


def own_model(conversation: Conversation) -> str | None:
    """What to load to go on with it. None, the default model, is only for one that never had a model."""
    if conversation.model.startswith("/") and not exists(Path(conversation.model)):
        raise ModelNotFoundError(f"This conversation's model, {conversation.model}, is gone: name one with -m.")
    name = own_name(conversation)
    name = conversation.model if local_path(name) else name  # A file in this folder would come before the name.
    if local_path(name) and (stored := find_stored(name)):
        return f"{stored.source}:{name}"
    return name or None
