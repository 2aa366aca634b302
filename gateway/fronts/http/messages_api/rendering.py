"""A reply as a message, whole or in events."""

from collections import defaultdict
from collections.abc import Iterator

from gateway.fronts.http.blocks import TEXT, THINKING, Block, BlockRenderer
from gateway.fronts.http.encoding import Nested
from gateway.fronts.http.events import Event
from gateway.fronts.http.messages_api.errors import describe_error
from gateway.fronts.http.messages_api.inputs import ToolInput
from gateway.fronts.http.routes import Accepted, Json
from seedspec.errors import RequestError
from seedspec.types import Usage

# Clients drop a thinking block that has no signature. It is not checked when it comes back.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageRenderer(BlockRenderer):
    def __init__(self, accepted: Accepted) -> None:
        super().__init__(accepted)
        self._inputs = defaultdict[int, ToolInput](ToolInput)  # by the block's index

    def opening_events(self) -> Iterator[Event]:
        yield _event("message_start", message=self._response())

    def closing_events(self) -> Iterator[Event]:
        extras = self._extras()
        ending = _event("message_delta", delta=self._ending(), usage=self._usage(), **extras)
        yield ending._replace(is_long=bool(extras))
        yield _event("message_stop")

    def failure_event(self, error: RequestError) -> Event:
        return Event(describe_error(error)[1], "error")

    def _start(self, block: Block) -> Iterator[Event]:
        content = self._content(block)
        if block.label == THINKING:
            content["signature"] = ""
        yield _event("content_block_start", index=block.index, content_block=content)

    def _extend(self, block: Block, text: str) -> Iterator[Event]:
        if block.label == THINKING:
            yield _delta(block, "thinking_delta", thinking=text)
        elif block.label == TEXT:
            yield _delta(block, "text_delta", text=text)
        elif text := self._inputs[block.index].feed(text):
            yield _delta(block, "input_json_delta", partial_json=text)

    def _stop(self, block: Block) -> Iterator[Event]:
        if block.label == THINKING:
            yield _delta(block, "signature_delta", signature=_SIGNATURE)
        elif block.label != TEXT and (rest := self._inputs[block.index].feed("", final=True)):
            yield _delta(block, "input_json_delta", partial_json=rest)
        yield _event("content_block_stop", index=block.index)

    def _response(self) -> Json:
        return {
            **self._identity(),
            "type": "message",
            "role": "assistant",
            "content": Nested(map(self._content, tuple(self._blocks))),
            **self._ending(),
            "usage": self._usage(),
            **self._extras(),
        }

    def _content(self, block: Block) -> Json:
        if block.label == THINKING:
            return {"type": "thinking", "thinking": block.text.getvalue(), "signature": _SIGNATURE}
        if block.label == TEXT:
            return {"type": "text", "text": block.text.getvalue()}
        call = {"id": block.label.call_id, "name": block.label.name}
        return {"type": "tool_use", **call, "input": self._inputs[block.index].value}

    def _ending(self) -> Json:
        last = self._last_piece
        if last and last.finish_reason == "stop" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        reason = _STOP_REASONS[last.finish_reason] if last and last.finish_reason else None
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out the cached ones, which are known at the end."""
        usage = self._last_piece and self._last_piece.usage
        usage = usage or Usage(len(self._prompt.token_ids), 0, 0, 0)
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _event(kind: str, **fields: object) -> Event:
    return Event({"type": kind, **fields}, kind)


def _delta(block: Block, kind: str, **fields: str) -> Event:
    return _event("content_block_delta", index=block.index, delta={"type": kind, **fields})
