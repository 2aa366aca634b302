"""Threads for native code that recurses as deep as its input is long."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

# llguidance follows a chain of `$ref`s by recursion, and an overflow would end the process. This
# is several times what the longest grammar that is allowed can need. Only what is used is resident.
_STACK_BYTES = 512 << 20

_lock = threading.Lock()

T = TypeVar("T")


class DeepStackExecutor(ThreadPoolExecutor):
    """A pool of threads with large stacks. If the system has no more to give, work waits for one.

    The stack size is a setting of the whole process, so it is raised only while a thread may start.
    """

    def _adjust_thread_count(self) -> None:
        with _lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                super()._adjust_thread_count()
            except RuntimeError as error:  # gRPC would stop serving for good
                if not self._threads:
                    raise
                logger.warning("%s: a call waits for one of %d", error, len(self._threads))
            finally:
                threading.stack_size(usual)


class FairExecutor:
    """Runs work on deep stacks. Keys take turns, and each has one thread at most, so that much slow
    work under one key holds up no other.
    """

    def __init__(self, num_threads: int, name: str) -> None:
        self._threads = DeepStackExecutor(num_threads, name)
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    def submit(self, key: Hashable, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if key not in self._queues:
                self._threads.submit(self._take_turn, key)
            self._queues.setdefault(key, deque()).append((future, work))
        return future

    def _take_turn(self, key: Hashable) -> None:
        with self._lock:
            future, work = self._queues[key].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in Rust is no Exception
                future.set_exception(error)
        with self._lock, contextlib.suppress(RuntimeError):  # the process is exiting
            if self._queues[key]:
                self._threads.submit(self._take_turn, key)
            else:
                del self._queues[key]
