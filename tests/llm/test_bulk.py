"""Sending many prompts, with no server."""

import threading

import grpc
import pytest

from seedspec import InvalidRequestError, RequestError
from seedspec.bulk import send_each


def test_nothing_is_sent_again_once_a_prompt_has_failed():
    is_sent, has_failed, senders = threading.Event(), threading.Event(), []

    def send(index):
        if index:
            is_sent.wait()
            raise InvalidRequestError("n", "is wrong")
        senders.append(threading.current_thread())
        is_sent.set()
        has_failed.wait()
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "it restarts")

    with pytest.raises(InvalidRequestError):
        send_each(send, 2, patience=1)
    has_failed.set()
    senders[0].join()
    assert len(senders) == 1
