"""Turns at the device, for the thread that makes steps and those that load and free."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

# They are the process's, as PyTorch allows one capture at a time in a process.
_held, _next_in_line = threading.RLock(), threading.Lock()
_thread = threading.local()


@contextmanager
def turn() -> Iterator[None]:
    """Keeps other threads' turns out. Turns may nest, and a finalizer may take one at any point.

    A thread that takes one after another lets in whoever waits, which a bare lock would not.
    """
    is_nested, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        with nullcontext() if is_nested else _next_in_line:
            _held.acquire()
        try:
            yield
        finally:
            _held.release()
    finally:
        _thread.is_inside = is_nested
