"""Sending many prompts, with no server."""

import signal
import threading
import time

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


def test_a_ctrl_c_that_another_thread_receives_ends_the_wait():
    is_interrupted, answered = threading.Event(), []

    def send(index):
        time.sleep(0.05)  # so that the caller is waiting
        signal.raise_signal(signal.SIGINT)
        is_interrupted.wait(10)
        answered.append(index)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            send_each(send, 1)
        assert not answered
    finally:
        signal.signal(signal.SIGINT, handler)
        is_interrupted.set()
