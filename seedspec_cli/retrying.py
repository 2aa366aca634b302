"""How a command that sends many requests takes the failure of one."""

import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from seedspec.errors import QUEUE_IS_FULL, RequestError

_Result = TypeVar("_Result")

_LONGEST_WAIT_SECONDS = 5.0


def retry_while_full(send: Callable[[], _Result]) -> _Result:
    """Waits for as long as the server's queue is full."""
    wait = 0.05
    while True:
        try:
            return send()
        except RequestError as error:
            if not str(error).startswith(QUEUE_IS_FULL):
                raise
        time.sleep(wait := min(2 * wait, _LONGEST_WAIT_SECONDS))


def is_about_the_request(error: RequestError) -> bool:
    """Returns whether the request is invalid or too large, which says nothing of the others.

    Use it after `retry_while_full`, since a full queue has the same status.
    """
    return error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
