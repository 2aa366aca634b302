"""A request's pieces, from when they are committed until its client reads them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

import grpc

from seedspec.errors import RequestError
from seedspec.types import Completion


def _size(piece: Completion) -> int:
    """Estimates a piece's bytes in memory. The prompt's part is left out: the prompt bounds it."""
    logprobs = sum(200 + 130 * len(it.top) for it in piece.logprobs)
    return 400 + 40 * len(piece.token_ids) + 120 * len(piece.origins) + logprobs


class Outbox:
    """Rounds never wait for a client. One that falls too far behind loses its request."""

    def __init__(
        self, num_replies: int, max_unread_bytes: int, on_settled: Callable[[], None]
    ) -> None:
        """`on_settled` is called when no more will be put, whether or not all has been read."""
        self.error: RequestError | None = None  # the first: it ends all of the request's replies
        self._on_settled = on_settled
        self._running = self._unfinished = num_replies
        self._limit = max_unread_bytes
        self._pieces: deque[Completion] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._is_reading = True  # as against writing to its client

    def put(self, piece: Completion) -> None:
        if self.error:
            return
        self._pieces.append(piece)
        self._unread_bytes += _size(piece)
        self._changed.set()
        self._running -= piece.finish_reason is not None
        if not self._running:
            self._on_settled()
        if self._unread_bytes > self._limit and not self._is_reading:
            self._pieces.clear()
            cause = f"the client has left more than {self._limit} bytes of the reply unread"
            self.fail(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause))

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self._on_settled()
        self._changed.set()

    async def pieces(self) -> AsyncIterator[Completion]:
        while self._unfinished:
            if self._pieces:
                piece, self._is_reading = self._pieces.popleft(), False
                self._unread_bytes -= _size(piece)
                self._unfinished -= piece.finish_reason is not None
                yield piece
            elif self.error:
                raise self.error
            else:
                self._is_reading = True
                self._changed.clear()
                await self._changed.wait()
