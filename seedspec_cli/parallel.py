"""Sends requests at once, and takes their answers in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AHEAD = 8  # items for each thread that may wait behind a slow one


def in_order(
    send: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int
) -> Iterator[_Result]:
    """Items are read only a little ahead. Unlike an executor's threads, these are not waited for
    after an error or a Ctrl-C.
    """
    pending: deque[AsyncResult[_Result]] = deque()
    with ThreadPool(at_once) as pool:
        for item in items:
            pending.append(pool.apply_async(send, (item,)))
            if len(pending) >= _AHEAD * at_once:
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()
