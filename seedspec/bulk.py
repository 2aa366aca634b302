"""Sends any number of prompts, within a server's limits and through its restarts."""

import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import grpc
from tqdm import tqdm

from seedspec.errors import QUEUE_IS_FULL, InvalidRequestError, RequestError

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 600.0  # a large model takes minutes to load again
REPLIES_AT_ONCE = 512  # twice the default batch, so that the next are always waiting
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 1.0  # seconds


def with_retries(call: Callable[[], _Result], patience: float = PATIENCE_SECONDS) -> _Result:
    """Repeats a call for as long as the queue is full, and for `patience` seconds while the server
    is unavailable.
    """
    wait, deadline = _FIRST_WAIT, None
    while True:
        try:
            return call()
        except RequestError as error:
            if str(error).startswith(QUEUE_IS_FULL):
                deadline = None
            elif error.code is grpc.StatusCode.UNAVAILABLE:
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() >= deadline:
                    raise
            else:
                raise
        time.sleep(wait)
        wait = min(2 * wait, _LONGEST_WAIT)


def send_each(
    send: Callable[[int], _Result],
    count: int,
    *,
    at_once: int = REPLIES_AT_ONCE,
    patience: float = PATIENCE_SECONDS,
    progress: bool = False,
) -> Sequence[_Result]:
    """Returns `send(0)`, `send(1)` and so on, which each send one prompt, and may be repeated.

    The first failure is raised at once, and no more are begun.
    """

    def numbered(index: int) -> tuple[int, _Result]:
        try:
            return index, with_retries(lambda: send(index), patience)
        except InvalidRequestError as error:
            field = error.field.replace("prompts[0]", f"prompts[{index}]")
            raise InvalidRequestError(field, error.problem) from None

    if not count:
        return []
    results = {}
    # Unlike an executor's threads, these are not waited for after an error or a Ctrl-C.
    with (
        ThreadPool(min(at_once, count)) as pool,
        tqdm(total=count, unit="prompt", disable=not (progress and sys.stderr)) as bar,
    ):
        for index, result in pool.imap_unordered(numbered, range(count)):
            results[index] = result
            bar.update()
    return [results[index] for index in range(count)]
