"""A request's pieces, from when they are committed until its client reads them."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import grpc

from gateway.config import RequestLimits
from gateway.deadlines import Deadline
from gateway.memory import Share
from gateway.replies.joining import JoinedPieces
from gateway.replies.sizes import (
    check_reply_size,
    generated_bytes,
    limited_bytes,
    prompt_bytes,
    too_large,
)
from gateway.validation.request import ValidRequest
from seedspec.errors import RequestError
from seedspec.types import Completion

TURN_SECONDS = 0.003  # for which one request's output may keep the event loop
_PIECE_BYTES = 400  # of the objects around a piece's tokens
_SPARE_PIECES = 64
_STALL_SECONDS = 1.0  # with nothing read


class Outbox:
    """Rounds never wait for a client. One that falls too far behind loses its request.

    Pieces that have to wait are joined, reply by reply. A request that is not streamed gets each
    reply as one piece.
    """

    def __init__(
        self,
        request: ValidRequest,
        is_whole: bool,
        limits: RequestLimits,
        share: Share,
        deadline: Deadline,
        on_settled: Callable[[], None],
    ) -> None:
        """Raises RequestError if what the replies are sure to hold has no room.

        `deadline` ends the front's sending. `on_settled` is called when no more will be put,
        whether or not all has been read.
        """
        check_reply_size(request, is_whole, limits.max_reply_bytes)
        share.reserve(prompt_bytes(request))
        share.evict, share.is_stalled = self._evict, self._is_stalled
        self.error: RequestError | None = None  # the first: it ends all of the request's replies
        self._request, self._is_whole, self._limits = request, is_whole, limits
        self._share, self._deadline, self._on_settled = share, deadline, on_settled
        self._running = self._unfinished = request.num_replies
        self._is_settled = False
        self._room = limits.max_reply_bytes - prompt_bytes(request)  # for whole replies
        self._most_pieces = 0 if is_whole else _SPARE_PIECES + 2 * request.num_replies
        self._pieces: deque[Completion] = deque()
        self._joined: dict[int, JoinedPieces] = {}  # by index; they come after `_pieces`
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._is_reading = True  # as against writing to its client
        self._progressed_at = time.monotonic()

    def put(self, piece: Completion) -> None:
        if self.error:
            return
        if piece.tool_call_deltas and self._is_whole:
            piece = replace(piece, tool_call_deltas=())
        size = generated_bytes(piece)
        if self._is_whole:
            self._room -= limited_bytes(self._request, piece)
        if not self._joined and len(self._pieces) < self._most_pieces:
            self._pieces.append(piece)
            size += _PIECE_BYTES
        elif joined := self._joined.get(piece.index):
            joined.add(piece)
        else:
            self._joined[piece.index] = JoinedPieces(piece)
            size += _PIECE_BYTES
        if piece.finish_reason:
            self._running -= 1
            if self._is_whole:
                self._pieces.append(self._joined.pop(piece.index).piece())
            if not self._running:
                self._settle()
        if self._pieces or not self._is_whole:
            self._changed.set()
        self._hold(size)

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self._settle()
        self._changed.set()

    async def pieces(self) -> AsyncIterator[Completion]:
        """Yields the pieces. The front calls `release` for each whole reply that it has sent."""
        turn_ends = time.monotonic() + TURN_SECONDS
        while self._unfinished:
            if self._pieces:
                piece, self._is_reading = self._pieces.popleft(), False
                self._progressed_at = time.monotonic()
                self._unfinished -= piece.finish_reason is not None
                yield piece
                if not self._is_whole:
                    self.release(piece)
                if self._pieces and time.monotonic() > turn_ends:
                    self._is_reading = True
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + TURN_SECONDS
            elif self._joined and not self._is_whole:
                self._pieces.extend(each.piece() for each in self._joined.values())
                self._joined.clear()
            elif self.error:
                raise self.error
            else:
                self._is_reading = True
                self._changed.clear()
                await self._changed.wait()
                turn_ends = time.monotonic() + TURN_SECONDS

    def release(self, piece: Completion) -> None:
        """Stops counting a piece that has been sent."""
        size = generated_bytes(piece) + _PIECE_BYTES
        self._unread_bytes -= size
        if piece.prompt_logprobs:
            size += prompt_bytes(self._request, len(piece.prompt_logprobs))
        self._share.add(-size)
        if self._is_settled:
            self.note_progress()

    def note_progress(self) -> None:
        """Gives a client whose replies have ended more time to read on."""
        self._progressed_at = time.monotonic()
        if self._is_settled:
            seconds = self._limits.read_seconds
            cause = f"the reply had ended, and was then left unread for {seconds:g} seconds"
            self._deadline.set(seconds, RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause))

    def _is_stalled(self) -> bool:
        return not self._is_reading and time.monotonic() - self._progressed_at > _STALL_SECONDS

    def _hold(self, size: int) -> None:
        self._unread_bytes += size
        self._share.add(size)
        if self._is_whole:
            if self._room < 0:
                self._drop(too_large(self._request, self._limits.max_reply_bytes))
        elif self._unread_bytes > (limit := self._limits.max_unread_bytes) and not self._is_reading:
            cause = f"the client has left more than {limit} bytes of the reply unread"
            self._drop(RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause))

    def _settle(self) -> None:
        if not self._is_settled and not self._deadline.is_over:
            self._is_settled = True
            self._on_settled()
            self.note_progress()

    def _drop(self, error: RequestError) -> None:
        self._pieces.clear()
        self._joined.clear()
        self._share.close()
        self.fail(error)

    def _evict(self, error: RequestError) -> None:
        self._drop(error)
        self._deadline.expire(error)  # the front may hold much of it
