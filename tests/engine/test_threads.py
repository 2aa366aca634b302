"""The threads that calls and grammars run on."""

import threading
from unittest import mock

from seedspec.transport.threads import DeepStackExecutor


def test_a_thread_starts_with_a_deep_stack_and_leaves_the_setting_alone():
    start, sizes = threading.Thread.start, []

    def noting(thread):
        sizes.append(threading.stack_size())
        start(thread)

    with DeepStackExecutor(1) as pool, mock.patch.object(threading.Thread, "start", noting):
        pool.submit(int).result()
    assert (sizes, threading.stack_size()) == ([512 << 20], 0)


def test_work_waits_for_a_thread_when_no_more_can_start():
    release = threading.Event()
    with DeepStackExecutor(4) as pool:
        first = pool.submit(release.wait)
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError) as start:
            second = pool.submit(int, "7")
        release.set()
        assert (start.called, first.result(), second.result()) == (True, True, 7)
