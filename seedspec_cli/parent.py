"""A service's line to the launcher that started it."""

import contextlib
import json
import os
import signal
import socket
import threading

PARENT_FD_VARIABLE = "_SEEDSPEC_PARENT_FD"


class Parent:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    @staticmethod
    def attach() -> "Parent | None":
        """Returns the launcher that started this process, if one did.

        The process then ends when the launcher does, even one that was killed outright.
        """
        if (descriptor := os.environ.pop(PARENT_FD_VARIABLE, None)) is None:
            return None
        parent = Parent(socket.socket(fileno=int(descriptor)))
        threading.Thread(target=parent._end_with_launcher, daemon=True).start()
        return parent

    def report(self, **status: str | float) -> None:
        """Tells the launcher `error`, or else `address`, `url` and `gpu_share` when it is ready."""
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(status).encode() + b"\n")

    def _end_with_launcher(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.recv(1)  # the launcher never writes, so this waits for its end
        os.kill(os.getpid(), signal.SIGKILL)
