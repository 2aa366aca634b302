"""Threads for native code that recurses as deep as its input is long."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

# llguidance follows a chain of `$ref`s by recursion, and an overflow would end the process. This
# is several times what the longest grammar that is allowed can need. Only what is used is resident.
_STACK_BYTES = 512 << 20

_lock = threading.Lock()
_P = ParamSpec("_P")
_Result = TypeVar("_Result")


class DeepStackExecutor(ThreadPoolExecutor):
    """A pool of threads with large stacks.

    The stack size is a setting of the whole process, so it is raised only while a thread may start.
    """

    def submit(
        self, fn: Callable[_P, _Result], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Future[_Result]:
        with _lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                return super().submit(fn, *args, **kwargs)
            finally:
                threading.stack_size(usual)
