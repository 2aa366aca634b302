"""A request while it runs."""

import asyncio
import uuid
from collections.abc import AsyncIterator

from gateway.reply import ReplyBuilder
from gateway.request import ValidRequest
from seedspec.errors import RequestError
from seedspec.protocol import SequenceSetup, SequenceUpdate, Verdict
from seedspec.token_log import TokenLog
from seedspec.types import Completion


class Sequence:
    """The truth about one reply. `tokens` only ever grows, and only by verified tokens."""

    def __init__(self, request: ValidRequest, reply: ReplyBuilder) -> None:
        self.id = uuid.uuid4().hex
        self.tokens = TokenLog(request.prompt)
        self.reply = reply
        self.num_cached_tokens = 0  # how many of `tokens` the verifier is believed to hold
        self.ended = False  # finished, failed or cancelled
        self._setup = SequenceSetup(len(request.prompt), request.sampling)
        self._outbox: asyncio.Queue[Completion | RequestError] = asyncio.Queue()

    def update(self, offset: int, count: int) -> SequenceUpdate:
        """For a worker that holds `offset` tokens: the next `count`."""
        return SequenceUpdate(
            sequence_id=self.id,
            offset=offset,
            prefix_hash=self.tokens.prefix_hash(offset),
            tokens=self.tokens[offset : offset + count],
            setup=self._setup if offset == 0 else None,
        )

    def commit(self, verdict: Verdict, num_drafted: int) -> None:
        piece = self.reply.commit(verdict, num_drafted)
        self.tokens.extend(piece.token_ids)
        self.ended = piece.finish_reason is not None
        self._outbox.put_nowait(piece)

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self.ended = True
            self._outbox.put_nowait(error)

    async def pieces(self) -> AsyncIterator[Completion]:
        while True:
            piece = await self._outbox.get()
            if isinstance(piece, RequestError):
                raise piece
            yield piece
            if piece.finish_reason:
                return
