"""Joins a reply's pieces as they come, so that holding them costs only what they say."""

from array import array
from dataclasses import replace

from gateway.replies.logprobs import LogprobArrays, arrays_in
from seedspec.types import Completion, TokenOrigin, ToolCall


class JoinedPieces:
    """What `Completion.join` gives, in arrays, and with no work left for the end."""

    def __init__(self, first: Completion) -> None:
        self._first = self._last = first
        self._text = bytearray()
        self._token_ids = array("I")
        self._logprobs: LogprobArrays | None = None
        self._calls: list[ToolCall] = []
        self._origins: list[TokenOrigin] = []
        self.add(first)

    def add(self, piece: Completion) -> None:
        self._last = piece
        self._text += piece.text.encode()
        self._token_ids.extend(piece.token_ids)
        self._calls += piece.tool_calls
        self._origins += piece.origins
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
            finish_reason=self._last.finish_reason,
            usage=self._last.usage,
        )
