"""Ways to take SIGINT and SIGTERM that lose neither.

A Python handler alone is not enough. It runs only on the main thread, and when two signals come
together another thread may take both, which leaves the main thread asleep in its system call.
"""

import contextlib
import os
import signal
import socket
import threading

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 10.0


def end_on_signals() -> None:
    """Lets either signal end the process at once, even if a script's `&` left SIGINT ignored."""
    for number in STOP_SIGNALS:
        # The kernel drops a signal to a container's first process unless it has a handler.
        signal.signal(number, _exit if os.getpid() == 1 else signal.SIG_DFL)


def _exit(number: int, _: object) -> None:
    os._exit(128 + number)


def limit_time_to_exit() -> None:
    """Ends the process if it is still there in ten seconds, as it is when a thread hangs."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()


class SignalQueue:
    """Records both signals from now on. `socket` is readable when a new one has come."""

    def __init__(self) -> None:
        self.socket, writer = socket.socketpair()
        self.socket.setblocking(False)
        writer.setblocking(False)
        self._received: list[int] = []
        # Whichever thread takes a signal writes its number there.
        signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)

    def received(self) -> list[int]:
        """Returns all the signals so far, in order."""
        with contextlib.suppress(BlockingIOError):
            self._received += self.socket.recv(64)
        return self._received

    def close(self) -> None:
        """Stops recording, in a process that is about to end. Later signals have no effect."""
        limit_time_to_exit()
        os.close(signal.set_wakeup_fd(-1))
        self.socket.close()
