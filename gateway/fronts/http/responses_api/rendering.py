"""A reply as a response object, whole or in events."""

import time
from collections.abc import Iterator
from itertools import count

from gateway.fronts.http.blocks import TEXT, Block, BlockRenderer, Kind
from gateway.fronts.http.encoding import Nested
from gateway.fronts.http.errors import describe
from gateway.fronts.http.events import Event
from gateway.fronts.http.logprobs import chat_logprobs
from gateway.fronts.http.responses_api.schemas import PLAIN
from gateway.fronts.http.routes import Accepted, Json
from gateway.replies.logprobs import LogprobArrays, arrays_in
from seedspec.errors import RequestError
from seedspec.types import Completion, Usage

# Each kind's prefix for ids, and the stem of its events' types.
_PREFIXES: dict[Kind, str] = {"thinking": "rs", "text": "msg", "call": "fc"}
_STEMS: dict[Kind, str] = {
    "thinking": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_NEVER_ELSE = {
    "object": "response",
    "error": None,
    "background": False,
    "previous_response_id": None,
    "store": False,
    "truncation": "disabled",
}
_MOST_LOGPROBS = 64  # that a delta encodes in one go


class ResponseRenderer(BlockRenderer):
    """Logprobs are those of all the reply's tokens, as in a chat. They go in its last item, which
    is then always a message.
    """

    def __init__(self, echoed: Json, has_encrypted: bool, accepted: Accepted) -> None:
        super().__init__(accepted)
        self._echoed, self._created_at = echoed, int(time.time())
        self._has_encrypted = has_encrypted
        self._numbers = count()
        self._token_bytes = accepted.codec.token_bytes
        self._logprobs = LogprobArrays(self._token_bytes)
        self._unsent = LogprobArrays(self._token_bytes)  # those that no delta has had
        self._final_block: Block | None = None  # once the reply has ended

    def opening_events(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, is_long=True, response=self._response())

    def closing_events(self) -> Iterator[Event]:
        yield self._event(self._status, is_long=True, response=self._response())

    def failure_event(self, error: RequestError) -> Event:
        """Has the error's fields twice. OpenAI's types want them at the top, and its client raises
        only for those under `error`.
        """
        _, body = describe(error)
        fields = {**body["error"], "type": "error", "sequence_number": next(self._numbers)}
        return Event(fields | body, "error")

    @property
    def _status(self) -> str:
        if self._last_piece is None:
            return "in_progress"
        return "incomplete" if self._last_piece.finish_reason == "length" else "completed"

    def _steps(self, piece: Completion) -> Iterator[list[Event]]:
        for more in arrays_in(piece.logprobs):
            self._logprobs.concatenate(more)
            self._unsent.concatenate(more)
        return super()._steps(piece)

    def _start(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "in_progress")
        if block.label.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.label.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def _extend(self, block: Block, text: str) -> Iterator[Event]:
        fields, is_long = {**self._place(block), "delta": text}, False
        if block.label == TEXT:
            fields["logprobs"] = []
            if self._unsent and (block is self._final_block or not self._may_alternate):
                fields["logprobs"] = chat_logprobs(self._unsent)["content"]
                is_long = len(self._unsent) > _MOST_LOGPROBS
                self._unsent = LogprobArrays(self._token_bytes)
        yield self._event(f"{_STEMS[block.label.kind]}.delta", is_long, **fields)

    def _stop(self, block: Block) -> Iterator[Event]:
        place, text, done = self._place(block), block.text.getvalue(), "{}.done".format
        if block.label.kind == "call":
            yield self._event(done(_STEMS["call"]), **place, name=block.label.name, arguments=text)
        else:
            fields = {"logprobs": self._logprobs_of(block)} if block.label == TEXT else {}
            yield self._event(done(_STEMS[block.label.kind]), True, **place, text=text, **fields)
            yield self._event("content_part.done", True, **place, part=self._part(block))
        yield self._event(
            "output_item.done", True, output_index=block.index, item=self._item(block)
        )

    def _finish(self) -> Iterator[Event]:
        has_answer = any(block.label.kind != "thinking" for block in self._blocks)
        if self._logprobs or (self._status == "completed" and not has_answer):
            yield from self._add(TEXT, "")
        if self._blocks:
            self._final_block = self._blocks[-1]
            if self._unsent:
                yield from self._extend(self._final_block, "")
        yield from super()._finish()

    def _event(self, kind: str, is_long: bool = False, /, **fields: object) -> Event:
        name = f"response.{kind}"
        return Event(
            {"type": name, "sequence_number": next(self._numbers), **fields}, name, is_long
        )

    def _response(self) -> Json:
        status, usage = self._status, self._last_piece and self._last_piece.usage
        response = {
            **self._identity(),
            **_NEVER_ELSE,
            **self._echoed,
            "created_at": self._created_at,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "incomplete_details": None,
            "output": Nested(map(self._item, tuple(self._blocks))),
            "usage": _usage(usage) if usage else None,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._last_piece and self._last_piece.logprobs_mode:
            response["logprobs_mode"] = self._last_piece.logprobs_mode
        return response | self._extras()

    def _item(self, block: Block, status: str = "completed") -> Json:
        kind, call_id, name = block.label
        status = self._status if block is self._final_block else status
        item = {"id": self._item_id(block), "status": status}
        if kind == "call":
            call = {"call_id": call_id, "name": name, "arguments": block.text.getvalue()}
            return {"type": "function_call", **item, **call}
        content = Nested([self._part(block)])
        if kind == "thinking":
            if self._has_encrypted and status != "in_progress":
                item["encrypted_content"] = PLAIN + block.text.getvalue()
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _STEMS[block.label.kind], "text": block.text.getvalue()}
        if block.label == TEXT:
            part.update(annotations=[], logprobs=self._logprobs_of(block))
        return part

    def _logprobs_of(self, block: Block) -> object:
        return chat_logprobs(self._logprobs)["content"] if block is self._final_block else []

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.label.kind == "call" else {**place, "content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.label.kind]}_{self._id.removeprefix('resp_')}_{block.index}"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.rejected_draft_tokens,
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
