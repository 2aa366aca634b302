"""A service's orderly end: it takes no new work, and finishes what it has."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

DEFAULT_DRAIN_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Drain:
    def __init__(self, seconds: float = DEFAULT_DRAIN_SECONDS) -> None:
        self._seconds = seconds
        self._ends_at = 0.0
        self.requested = asyncio.Event()

    @property
    def seconds_left(self) -> float:
        """The time left for what has been written to reach its clients: 0 unless the work was
        finished.
        """
        return max(self._ends_at - time.monotonic(), 0)

    async def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Waits until `is_done`, or until the drain's time is up."""
        logger.info("draining, for up to %g seconds", self._seconds)
        ends_at = time.monotonic() + self._seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                while not is_done():  # noqa: ASYNC110 - no one event says so
                    await asyncio.sleep(_POLL_SECONDS)
        self._ends_at = ends_at


async def first_of(*parts: Awaitable[object]) -> None:
    """Runs them until one returns or raises, and then waits for the rest to be cancelled."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
