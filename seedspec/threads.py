"""Threads for native code that recurses as deep as its input is long."""

import threading
from concurrent.futures import ThreadPoolExecutor

# llguidance follows a chain of `$ref`s by recursion, and an overflow would end the process. This
# is several times what the longest grammar that is allowed can need. Only what is used is resident.
_STACK_BYTES = 512 << 20

_lock = threading.Lock()


def deep_stack_executor(size: int, name: str) -> ThreadPoolExecutor:
    """The stack size is a setting of the whole process, so the threads are all started now."""
    executor = ThreadPoolExecutor(size, thread_name_prefix=name)
    all_started = threading.Barrier(size + 1)
    with _lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            for _ in range(size):
                executor.submit(all_started.wait)
        except RuntimeError:  # no thread to be had
            all_started.abort()
            raise
        finally:
            threading.stack_size(usual)
    all_started.wait()
    return executor
