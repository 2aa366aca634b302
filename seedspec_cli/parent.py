"""A server's line to the launcher, or the `LLM`, that started it."""

import contextlib
import json
import os
import signal
import socket
import threading

from seedspec.children import PARENT_FD_VARIABLE


class Parent:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    @staticmethod
    def attach(ending: signal.Signals) -> "Parent | None":
        """Returns the parent that started this process with `spawn`, if one did.

        The process then gets the signal `ending` when the parent ends, even if killed outright.
        """
        if (descriptor := os.environ.pop(PARENT_FD_VARIABLE, None)) is None:
            return None
        parent = Parent(socket.socket(fileno=int(descriptor)))
        threading.Thread(target=parent._end_with_parent, args=[ending], daemon=True).start()
        return parent

    def report(self, **status: str | float | list[str]) -> None:
        """Tells the parent `error`, or else `address`, `url` and `gpu_share` when it is ready.

        `serve` first tells it the names of its `flags`.
        """
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(status).encode() + b"\n")

    def _end_with_parent(self, ending: signal.Signals) -> None:
        with contextlib.suppress(OSError):
            self._connection.recv(1)  # the parent never writes, so this waits for its end
        os.kill(os.getpid(), ending)
