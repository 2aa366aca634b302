"""How a command that sends many requests takes the failure of one."""

from collections.abc import Callable
from typing import TypeVar

import grpc

from seedspec.errors import RequestError
from seedspec.retries import with_retries

_Result = TypeVar("_Result")


def retry_while_full(send: Callable[[], _Result]) -> _Result:
    """Waits for as long as the server's queue is full, but not for one that is unavailable."""
    return with_retries(send, patience=0)


def is_about_the_request(error: RequestError) -> bool:
    """Returns whether the request is invalid or too large, which says nothing of the others.

    Use it after `retry_while_full`, since a full queue has the same status.
    """
    return error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
