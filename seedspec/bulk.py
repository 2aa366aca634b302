"""Sends any number of prompts, within a server's limits and through its restarts."""

import multiprocessing
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from tqdm import tqdm

from seedspec.errors import InvalidRequestError, SeedspecError
from seedspec.retries import PATIENCE_SECONDS, with_retries

_Result = TypeVar("_Result")

REPLIES_AT_ONCE = 512  # twice the default batch, so that the next are always waiting
_WAKING_SECONDS = 0.1  # a Ctrl-C may reach another thread, and then wakes no waiting one


def send_each(
    send: Callable[[int], _Result],
    count: int,
    *,
    at_once: int = REPLIES_AT_ONCE,
    patience: float = PATIENCE_SECONDS,
    progress: bool = False,
) -> Sequence[_Result]:
    """Returns `send(0)`, `send(1)` and so on, which each send one prompt, and may be repeated.

    The first failure is raised at once, and no more are begun or repeated.
    """
    is_over = threading.Event()

    def attempt(index: int) -> _Result:
        if is_over.is_set():
            raise SeedspecError("nobody waits for this reply")
        return send(index)

    def numbered(index: int) -> tuple[int, _Result]:
        try:
            return index, with_retries(lambda: attempt(index), patience)
        except InvalidRequestError as error:
            field = error.field.replace("prompts[0]", f"prompts[{index}]")
            raise InvalidRequestError(field, error.problem) from None

    if not count:
        return []
    results: dict[int, _Result] = {}
    # Unlike an executor's threads, these are not waited for after an error or a Ctrl-C.
    with (
        ExitStack() as ending,
        ThreadPool(min(at_once, count)) as pool,
        tqdm(total=count, unit="prompt", disable=not (progress and sys.stderr)) as bar,
    ):
        ending.callback(is_over.set)
        finished = pool.imap_unordered(numbered, range(count))
        while len(results) < count:
            with suppress(multiprocessing.TimeoutError):
                index, result = finished.next(_WAKING_SECONDS)
                results[index] = result
                bar.update()
    return [results[index] for index in range(count)]
