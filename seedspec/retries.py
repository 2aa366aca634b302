"""Repeats a call that a server could not take just then."""

import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from seedspec.errors import QUEUE_IS_FULL, RequestError

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 600.0  # a large model takes minutes to load again
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 1.0  # seconds


def with_retries(call: Callable[[], _Result], patience: float) -> _Result:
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
