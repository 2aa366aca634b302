"""The threads on which requests are parsed, checked and tokenised."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from seedspec.errors import RequestError

_Result = TypeVar("_Result")

_LARGE_BYTES = 128 << 10
_THREADS = 4  # more would only take the GIL from the event loop more often


class ValidationThreads:
    """Large requests take turns on a thread of their own.

    So only one at a time has its parsed form in memory, and ordinary ones never wait behind them.
    """

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(_THREADS, "validate")
        self._large = ThreadPoolExecutor(1, "validate-large")

    async def run(self, work: Callable[[], _Result], num_bytes: int) -> _Result:
        threads = self._large if num_bytes > _LARGE_BYTES else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(threads, _without_frames, work)

    def close(self) -> None:
        for threads in (self._ordinary, self._large):
            threads.shutdown(wait=False, cancel_futures=True)


def _without_frames(work: Callable[[], _Result]) -> _Result:
    """Runs the work. A refusal's frames would keep the parsed request until the next collection."""
    try:
        return work()
    except RequestError as error:
        traceback.clear_frames(error.__traceback__)
        error.__cause__ = error.__context__ = None
        raise error.with_traceback(None) from None
