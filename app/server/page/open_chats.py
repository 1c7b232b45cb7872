"""The chats that pages are using."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.server.page.views import OpenChat

SAVE_AGAIN_SECONDS = 2
KEPT_OPEN = 8

Result = TypeVar("Result")


class OpenChats:
    """They are used on a thread of their own: another process may hold the store, and API clients share the loop."""

    def __init__(self) -> None:
        self.history = History()
        self.thread = ThreadPoolExecutor(1, "chats")
        self.all: list[OpenChat] = []
        self._saving: asyncio.Task[None] | None = None

    async def run(self, function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
        try:
            return await asyncio.wrap_future(self.thread.submit(function, *arguments, **keywords))
        except ConversationNotFoundError:
            raise HTTPException(404, "This conversation has been deleted in another window.") from None

    def find(self, conversation_id: int) -> OpenChat | None:
        named = (each for each in self.all if conversation_id in (each.chat.conversation.id, each.unsaved_id))
        return next(named, None) if conversation_id else None

    def keep_saving(self) -> None:
        """Tries again until the store has taken everything, whether or not a page is open."""

        async def save() -> None:
            while unsaved := [each.chat for each in self.all if each.chat.problem and not each.chat.deleted]:
                await asyncio.sleep(SAVE_AGAIN_SECONDS)
                for chat in unsaved:
                    await self.run(chat.save)

        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(save())

    # The rest is for `run`.

    def get(self, conversation_id: int) -> OpenChat:
        opened = self.find(conversation_id) or OpenChat(Chat(self.history.get(conversation_id), self.history))
        opened.chat.refresh()
        if opened.chat.deleted:
            self.close(opened)
            raise ConversationNotFoundError
        return self.keep(opened)

    def keep(self, opened: OpenChat) -> OpenChat:
        others = [each for each in self.all if each is not opened]
        needed = [each for each in others[:-KEPT_OPEN] if each.is_busy or each.chat.problem]
        self.all = [*needed, *others[-KEPT_OPEN:], opened]
        return opened

    def close(self, opened: OpenChat) -> None:
        self.all = [each for each in self.all if each is not opened]
