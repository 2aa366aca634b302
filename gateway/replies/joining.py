"""Joins a reply's pieces as they come, so that holding them costs only what they say."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from gateway.replies.logprobs import LogprobArrays, arrays_in
from seedspec.types import Completion, TokenOrigin, ToolCall, ToolCallDelta


class JoinedPieces:
    """What `Completion.join` gives, in arrays, and with no work left for the end.

    A stream's pieces keep their deltas, as one for each call.
    """

    def __init__(self, first: Completion) -> None:
        self._first = self._last = first
        self._text, self._reasoning = bytearray(), bytearray()
        self._deltas: dict[int, tuple[ToolCallDelta, bytearray]] = {}  # by the call's index
        self._token_ids = array("I")
        self._logprobs: LogprobArrays | None = None
        self._calls: list[ToolCall] = []
        self._origins: list[TokenOrigin] = []
        self._masks: list[Sequence[int]] = []
        self.add(first)

    def add(self, piece: Completion) -> None:
        self._last = piece
        self._text += piece.text.encode()
        self._reasoning += piece.reasoning_content.encode()
        for delta in piece.tool_call_deltas:
            _, arguments = self._deltas.setdefault(delta.index, (delta, bytearray()))
            arguments += delta.arguments.encode()
        self._token_ids.extend(piece.token_ids)
        self._calls += piece.tool_calls
        self._origins += piece.origins
        self._masks += piece.sampling_mask
        for more in arrays_in(piece.logprobs):
            if self._logprobs is None:
                self._logprobs = LogprobArrays(more.token_bytes)
            self._logprobs.concatenate(more)

    def piece(self) -> Completion:
        """Returns them as one piece. No more may be added after that."""
        return replace(
            self._first,
            text=self._text.decode(),
            token_ids=self._token_ids,
            logprobs=self._logprobs or (),
            tool_calls=tuple(self._calls),
            origins=tuple(self._origins),
            sampling_mask=self._masks or (),
            reasoning_content=self._reasoning.decode(),
            tool_call_deltas=tuple(
                replace(first, arguments=text.decode()) for first, text in self._deltas.values()
            ),
            finish_reason=self._last.finish_reason,
            stop_string=self._last.stop_string,
            usage=self._last.usage,
        )
