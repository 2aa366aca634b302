"""Runs services as child processes, and leaves none behind."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NoReturn, Self

from seedspec.errors import SeedspecError, StartupError
from seedspec_cli.parent import PARENT_FD_VARIABLE

_GRACE_SECONDS = 5.0
_NOT_FLAGS = {"SEEDSPEC_CPU_ISA"}


class Child:
    def __init__(self, command: str, flags: Mapping[str, object]) -> None:
        """A flag that is None or False is left out, True has no value, and a list is repeated."""
        self.command = command
        self.address: str | None = None
        self.url = ""  # of its HTTP front, if it has one
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if item is True else f"={item}")
            for name, value in flags.items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None and item is not False
        ]
        # The launcher has read the flags' variables, and passes on what each child should get.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SEEDSPEC_") or name in _NOT_FLAGS
        }
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "seedspec_cli", command, *arguments],
                env={**environment, PARENT_FD_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the launcher alone
            )

    def read_status(self) -> None:
        """Takes the child's next report. Raises if it has failed or ended."""
        with self.connection.makefile("rb", buffering=0) as stream:
            status = json.loads(stream.readline() or "{}")
        if "error" in status:
            raise StartupError(status["error"])
        if "address" not in status:
            raise SeedspecError(f"`seedspec {self.command}` {_describe_exit(self.process.wait())}")
        self.address, self.url = status["address"], status["url"]


class Launcher:
    def __init__(self) -> None:
        self._children: list[Child] = []

    def start(self, command: str, **flags: object) -> Child:
        self._children.append(Child(command, flags))
        return self._children[-1]

    def address_of(self, child: Child) -> str:
        """Waits until the child is ready. Raises if any child fails meanwhile."""
        while child.address is None:
            self._poll()
        return child.address

    def watch(self) -> NoReturn:
        """Raises when a child ends."""
        while True:
            self._poll()

    def _poll(self) -> None:
        by_connection = {child.connection: child for child in self._children}
        readable, _, _ = select.select(list(by_connection), [], [])
        by_connection[readable[0]].read_status()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            deadline = time.monotonic() + _GRACE_SECONDS
            for child in reversed(self._children):  # gateways first, so that they miss nobody
                child.process.terminate()
                child.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            pass
        finally:  # also after a second Ctrl-C
            for child in self._children:
                child.process.kill()
                child.process.wait()
                child.connection.close()


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed; if nobody did that, the machine ran out of memory"
    return f"ended on {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
