"""OpenAI's /v1/responses: the answer, which is a row of items."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, finished_calls, new_id, runs
from mlx_run.app.server.apis.fields import Json
from mlx_run.app.server.apis.generation import Generation
from mlx_run.app.server.web.bodies import parse_json
from mlx_run.app.server.work.worker import Worker

# For each type of part: its item's list, its event, its text's event, and the key of its place in the list.
PARTS = {
    "output_text": ("content", "content_part", "output_text", "content_index"),
    "reasoning_text": ("content", "content_part", "reasoning_text", "content_index"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | ({"annotations": [], "logprobs": []} if kind == "output_text" else {})


def _free_text(arguments: str) -> str:
    try:
        return str(parse_json(arguments)["input"])
    except (ValueError, KeyError):  # it broke off
        return arguments


class ResponsesAnswer(Answer):
    names_events = True

    def __init__(
        self, worker: Worker, generation: Generation, tools: Mapping[str, Json], repeated: Json, *, summarise: bool
    ) -> None:
        """`tools` says how the client knows each tool, and `repeated` is what a response repeats of its request.

        Codex shows only a summary of reasoning, so one that asks for a summary gets the whole again as that.
        """
        super().__init__(worker, generation)
        self._tools, self._repeated = tools, repeated
        self._part_kinds = {"message": ["output_text"], "reasoning": ["reasoning_text"] + ["summary_text"] * summarise}
        self._id, self._numbers = new_id("resp_"), count()
        self._done: list[Json] = []
        self._item: Json = {}
        self._texts: list[str] = []
        self._reasoning_tokens = 0

    def whole(self, pieces: list[Piece]) -> Json:
        deque(self.delta(0, replace(pieces[0], call_parts=finished_calls(pieces[0]))), maxlen=0)
        response: Json = list(self.closing())[-1]["response"]
        return response

    def opening(self) -> Iterable[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.heartbeat()

    def heartbeat(self) -> Iterable[Json]:
        yield self._event("in_progress", response=self._response("in_progress"))

    def delta(self, index: int, piece: Piece) -> Iterable[Json]:
        for kind, run in runs(piece):
            if kind == "call":
                if run.name:
                    identity = self._tools.get(run.name, {"type": "function_call", "name": run.name})
                    empty = {"arguments" if identity["type"] == "function_call" else "input": ""}
                    yield from self._begin({"id": new_id("fc_"), "call_id": new_id("call_"), **identity, **empty})
                yield from self._add(run.arguments)
                if run.last:
                    yield from self._end("completed")
                continue
            if kind == "reasoning" and self._item.get("type") != "reasoning":
                yield from self._begin({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
            if kind == "text" and self._item.get("type") != "message":
                yield from self._begin({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
            yield from self._add(run)

    def closing(self) -> Iterable[Json]:
        is_cut = self.ticket.reply.finish_reason == "length"
        yield from self._end("incomplete" if is_cut else None)
        status = "incomplete" if is_cut else "completed"
        details = {"reason": "max_output_tokens"} if is_cut else None
        yield self._event(status, response=self._response(status, incomplete_details=details, usage=self._usage()))

    def failure(self, body: Json) -> Iterable[Json]:
        error = body["error"]
        # Codex repeats the request after any other code.
        code = error["code"] or ("invalid_prompt" if error["type"] == "invalid_request_error" else "server_error")
        yield self._event(
            "failed", response=self._response("failed", error={"code": code, "message": error["message"]})
        )

    def _begin(self, item: Json) -> Iterator[Json]:
        yield from self._end(None)
        self._item, self._texts = item, []
        yield self._event("output_item.added", output_index=len(self._done), item=item | {"status": "in_progress"})
        for kind in self._part_kinds.get(item["type"], ()):
            _, part_event, _, place = PARTS[kind]
            yield self._about_item(f"{part_event}.added", part=_part(kind, ""), **{place: 0})

    def _add(self, text: str) -> Iterator[Json]:
        self._texts.append(text)
        if self._item["type"] == "function_call":
            yield self._about_item("function_call_arguments.delta", delta=text)
        for kind in self._part_kinds.get(self._item["type"], ()):
            _, _, text_event, place = PARTS[kind]
            yield self._about_item(f"{text_event}.delta", delta=text, logprobs=[], **{place: 0})

    def _end(self, status: str | None) -> Iterator[Json]:
        """With no status, text is complete, and a call has broken off."""
        if not self._item:
            return
        text = "".join(self._texts)
        item = self._item | {"status": status or ("incomplete" if "call_id" in self._item else "completed")}
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = _free_text(text)
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "reasoning":
            self._reasoning_tokens += len(self.ticket.tokenizer.encode(text))
        for kind in self._part_kinds.get(item["type"], ()):
            key, part_event, text_event, place = PARTS[kind]
            item[key] = [_part(kind, text)]
            yield self._about_item(f"{text_event}.done", text=text, logprobs=[], **{place: 0})
            yield self._about_item(f"{part_event}.done", part=item[key][0], **{place: 0})
        yield self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._item = {}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _about_item(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._item["id"], output_index=len(self._done), **fields)

    def _response(self, status: str, **more: Any) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.ticket.target.name,
            "output": [] if status == "in_progress" else self._done,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._repeated,
            **more,
        }

    def _usage(self) -> Json:
        stats = self.ticket.reply.stats
        return {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, stats.reply_tokens)},
            "total_tokens": stats.prompt_tokens + stats.reply_tokens,
        }
