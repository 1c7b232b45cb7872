"""The real command on its own terminal, but for one question, whose reply goes on slowly until it is stopped."""

import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from mlx_run.app.api.model import Model
from mlx_run.app.cli import main
from mlx_run.app.engine.stream import Stream

ENDLESS = "Count from 1 to 1000, like this: 1, 2, 3, 4, 5,"
SCRIPT_FOLDER = "SLOW_CHAT_SCRIPT_FOLDER"
"""If this variable is set, a tiny model says what a trained one would."""


def script_replies(folder):
    sys.path.append(str(Path(__file__).parents[1]))
    from support.scripted import Script

    counting = ", ".join(map(str, range(6, 1001)))
    Script(SimpleNamespace(setattr=setattr), folder).answer(lambda prompt: counting if ENDLESS in prompt else "Paris.")


def slow_down_endless_replies():
    stream_chat, next_piece = Model.stream_chat, Stream.__next__

    def started(model, messages, **options):
        is_endless = messages[-1]["content"] == ENDLESS
        stream = stream_chat(model, messages, ignore_eos=is_endless, draft=not is_endless, **options)
        stream.pause = 0.1 * is_endless
        return stream

    def paused(stream):
        time.sleep(stream.pause)
        return next_piece(stream)

    Model.stream_chat, Stream.__next__ = started, paused


if __name__ == "__main__":
    os.login_tty(os.dup(0))  # A controlling terminal is what turns Ctrl-C into a signal.
    slow_down_endless_replies()
    if SCRIPT_FOLDER in os.environ:
        script_replies(Path(tempfile.mkdtemp(dir=os.environ[SCRIPT_FOLDER])))
    main()
