"""What a front sends a request's replies from."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator

from gateway.replies.logprobs import arrays_in, bytes_a_token
from gateway.replies.outbox import TURN_SECONDS, Outbox
from seedspec.types import Completion

_MOST_LOGPROBS, _MOST_IDS = 64, 4096  # that are encoded in one go
_MOST_LOGPROB_BYTES = _MOST_LOGPROBS * bytes_a_token(20)  # fewer, if each has more of the likeliest
_TURN_BYTES = 256 << 10


def is_long(piece: Completion) -> bool:
    """Returns whether encoding the piece in one go would hold up other streams."""
    num_mask_ids = sum(map(len, piece.sampling_mask))
    if len(piece.token_ids) + len(piece.prompt_token_ids) + num_mask_ids > _MOST_IDS:
        return True
    arrays = arrays_in(piece.logprobs, piece.prompt_logprobs)
    return bool(arrays) and (
        sum(map(len, arrays)) > _MOST_LOGPROBS
        or sum(each.num_bytes for each in arrays) > _MOST_LOGPROB_BYTES
    )


class Delivery:
    def __init__(
        self, pieces: AsyncIterator[Completion], outbox: Outbox, turn: asyncio.Lock
    ) -> None:
        """`turn` is shared by all requests, so that only one at a time does long work."""
        self.pieces = pieces
        self._outbox, self._turn = outbox, turn

    async def whole(self) -> Iterator[Completion]:
        """Waits for all the replies, and returns them in order. Each is let go once it is used."""
        replies = {}
        async for reply in self.pieces:
            replies[reply.index] = reply
            self._outbox.note_progress()  # the time that receipts take is not the client's

        def in_order() -> Iterator[Completion]:
            for index in sorted(replies):
                yield replies[index]
                self._outbox.release(replies.pop(index))

        return in_order()

    async def in_turns(self, parts: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Runs an encoder a few milliseconds at a time, and yields what each turn has made.

        A thread would slow the event loop more, by keeping the GIL at each of its system calls.
        """
        data, has_more = _one_turn(parts)
        yield data
        while has_more:
            self._outbox.note_progress()
            async with self._turn:
                await asyncio.sleep(0)
                data, has_more = _one_turn(parts)
            yield data


def _one_turn(parts: Iterator[bytes]) -> tuple[bytes, bool]:
    """Returns the parts that one turn has time for, and whether there may be more."""
    made, size, ends_at = [], 0, time.monotonic() + TURN_SECONDS
    for part in parts:
        made.append(part)
        size += len(part)
        if size > _TURN_BYTES or time.monotonic() > ends_at:
            return b"".join(made), True
    return b"".join(made), False
