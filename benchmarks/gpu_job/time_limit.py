"""Interrupts work that has hung."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class OutOfTime(KeyboardInterrupt):
    """A part has used up its time.

    It is a KeyboardInterrupt so that neither asyncio nor an `except Exception` swallows it.
    """


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises OutOfTime in the main thread, even one that waits in a system call."""

    def interrupt(*_: object) -> NoReturn:
        raise OutOfTime(f"it was stopped after {seconds:g} s")

    previous = signal.signal(signal.SIGUSR1, interrupt)  # SIGALRM is pytest-timeout's
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
