"""A timeout that others may move, and that ends its block with an error of their choice."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from seedspec.errors import RequestError


class Deadline:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.error: RequestError | None = None
        self.is_over = False
        self._timeout = timeout

    def set(self, seconds: float, error: RequestError) -> None:
        """Has the block raise `error` in so many seconds. Once that time is up, it stands."""
        now, when = asyncio.get_running_loop().time(), self._timeout.when()
        if not (self.is_over or self._timeout.expired()) and (when is None or when > now):
            self.error = error
            self._timeout.reschedule(now + seconds)

    def expire(self, error: RequestError) -> None:
        self.set(0, error)


@asynccontextmanager
async def movable_deadline() -> AsyncIterator[Deadline]:
    """Gives a deadline that is not set yet."""
    timeout = asyncio.timeout(None)
    deadline = Deadline(timeout)
    try:
        async with timeout:
            yield deadline
    except TimeoutError:
        if deadline.error and timeout.expired():
            raise deadline.error from None
        raise
    finally:
        deadline.is_over = True
