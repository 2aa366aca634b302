"""Runs services as child processes, keeps them running, and leaves none behind."""

import logging
import select
import signal
import sys
import time
from collections.abc import Mapping
from typing import NoReturn, Self

from seedspec.children import describe_exit, read_report, spawn
from seedspec.errors import SeedspecError, StartupError
from seedspec_cli.signals import SignalQueue

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.02
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 30.0  # seconds
_STEADY_SECONDS = 60.0  # a child that served for this long starts its backoff afresh


class StopRequested(Exception):
    """The launcher has been sent SIGINT or SIGTERM."""


class Child:
    def __init__(self, command: str, flags: Mapping[str, object], python: str) -> None:
        """Starts `seedspec COMMAND` with the flags, which are as `spawn` takes them."""
        self.command = command
        self.address: str | None = None
        self.url = ""  # of its HTTP front, if it has one
        self.gpu_share = 0.0  # of its card's memory, if it was given a limit
        self.restart_at: float | None = None  # set while it is down
        self._flags, self._python = dict(flags), python
        self._backoff = _FIRST_BACKOFF
        self.start()

    def start(self) -> None:
        self.restart_at = None
        self.ready_at: float | None = None
        self.process, self.connection = spawn(self.command, self._flags, python=self._python)

    def read_status(self) -> None:
        """Takes the child's next report. Raises if it has failed or ended."""
        status = read_report(self.connection)
        if "error" in status:
            raise StartupError(status["error"])
        if "address" not in status:
            raise SeedspecError(f"`seedspec {self.command}` {describe_exit(self.process.wait())}")
        self.address, self.url = status["address"], status["url"]
        self.gpu_share = status.get("gpu_share", 0.0)
        self.ready_at = time.monotonic()
        # It comes back on the ports that it was given, or chose.
        self._flags["grpc_port" if self.url else "port"] = self.address.rpartition(":")[2]
        if self.url:
            self._flags["http_port"] = self.url.rpartition(":")[2]

    def schedule_restart(self) -> float:
        """Returns the seconds until then."""
        self.end()
        if self.ready_at and time.monotonic() - self.ready_at >= _STEADY_SECONDS:
            self._backoff = _FIRST_BACKOFF
        delay, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
        self.restart_at = time.monotonic() + delay
        return delay

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Launcher:
    def __init__(self, python: str = sys.executable) -> None:
        """The children are those of the install that `python` has."""
        self._python = python
        self._children: list[Child] = []
        self._signals: SignalQueue | None = None
        self._drain_seconds = 0.0

    def stop_on_signals(self, drain_seconds: float) -> None:
        """Makes its waits raise StopRequested after SIGINT or SIGTERM.

        On leaving, it then drains the children for SIGTERM, and kills them for any second signal.
        """
        self._signals, self._drain_seconds = SignalQueue(), drain_seconds

    def _received(self) -> list[int]:
        return self._signals.received() if self._signals else []

    def start(self, command: str, **flags: object) -> Child:
        self._children.append(Child(command, flags, self._python))
        return self._children[-1]

    def address_of(self, child: Child) -> str:
        """Waits until the child is ready. Raises if any child fails meanwhile."""
        while child.address is None:
            for reporting in self._readable():
                reporting.read_status()
        return child.address

    def supervise(self) -> NoReturn:
        """Restarts each child that ends, or fails to start again."""
        while True:
            for child in self._readable():
                try:
                    child.read_status()
                except SeedspecError as error:
                    logger.error("%s; restarting it in %g s", error, child.schedule_restart())
            for child in self._children:
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    child.start()

    def _readable(self) -> list[Child]:
        """Waits for a report or a signal, or until a restart is due."""
        running = {it.connection: it for it in self._children if it.restart_at is None}
        due = [it.restart_at for it in self._children if it.restart_at is not None]
        timeout = max(min(due) - time.monotonic(), 0) if due else None
        watched = [*running, self._signals.socket] if self._signals else [*running]
        readable = select.select(watched, [], [], timeout)[0]
        if self._received():
            raise StopRequested
        return [running[each] for each in readable]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._stop_in_turn()
        finally:
            for child in self._children:
                child.end()
            if self._signals:
                self._signals.close()

    def _stop_in_turn(self) -> None:
        """Asks each child to end, and waits for it, until time is up or a second signal comes."""
        drains = self._received() == [signal.SIGTERM]
        deadline = time.monotonic() + (self._drain_seconds if drains else 0) + _GRACE_SECONDS
        for child in reversed(self._children):  # gateways first, so that they miss nobody
            # One that is still starting may ignore SIGINT, and SIGTERM ends it without a word.
            is_abrupt = not drains and child.ready_at is not None
            child.process.send_signal(signal.SIGINT if is_abrupt else signal.SIGTERM)
            while child.process.poll() is None:
                if len(self._received()) > 1 or time.monotonic() > deadline:
                    return
                time.sleep(_POLL_SECONDS)
