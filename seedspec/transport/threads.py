"""Threads for native code that recurses as deep as its input is long."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

logger = logging.getLogger(__name__)

# llguidance follows a chain of `$ref`s by recursion, and an overflow would end the process. This
# is several times what the longest grammar that is allowed can need. Only what is used is resident.
_STACK_BYTES = 512 << 20

_lock = threading.Lock()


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
