"""Starts a `seedspec` command as a child process that ends when its parent does."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping
from typing import Any

PARENT_FD_VARIABLE = "_SEEDSPEC_PARENT_FD"
_NOT_FLAGS = {"SEEDSPEC_CPU_ISA"}
_KEYS = ("api_key", "admin_key")

_connections: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def spawn(
    command: str,
    flags: Mapping[str, object],
    *,
    defaults: Mapping[str, object] | None = None,
    python: str = sys.executable,
    captures_output: bool = False,
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Returns the process, and the connection on which it reports. Closing that ends it.

    A flag that is None or False is left out, True has no value, and a list is repeated. `defaults`
    hold for the flags that are not given under any spelling. No SEEDSPEC_ variable of the parent's
    sets one.
    """
    # Anyone on the machine can read a command line, so keys go in the environment.
    variables = {**(defaults or {}), **{name: flags[name] for name in _KEYS if flags.get(name)}}
    arguments = [
        f"--{name.replace('_', '-')}" + ("" if item is True else f"={item}")
        for name, value in flags.items()
        for item in _values(value)
        if name not in _KEYS and item is not None and item is not False
    ]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SEEDSPEC_") or name in _NOT_FLAGS
    }
    for name, value in variables.items():
        environment[f"SEEDSPEC_{name.upper()}"] = " ".join(map(str, _values(value)))
    ours, theirs = map(_above_standard_streams, socket.socketpair())
    _connections.add(ours)
    with theirs:
        try:
            process = subprocess.Popen(
                [python, "-P", "-m", "seedspec_cli", command, *arguments],
                env={**environment, PARENT_FD_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if captures_output else None,
                stderr=subprocess.STDOUT if captures_output else None,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches the parent alone
            )
        except BaseException:
            ours.close()
            raise
    return process, ours


def read_report(connection: socket.socket) -> dict[str, Any]:
    """Waits for a child's next report, which is empty if the child has ended."""
    with connection.makefile("rb", buffering=0) as stream:
        report: dict[str, Any] = json.loads(stream.readline() or "{}")
    return report


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed; if nobody did that, the machine ran out of memory"
    return f"ended on {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def _values(value: object) -> list[object]:
    return [*value] if isinstance(value, list | tuple) else [value]


def _above_standard_streams(end: socket.socket) -> socket.socket:
    """Moves a socket off descriptors 0 to 2, which it gets in a process that has closed them."""
    with end:
        return socket.socket(fileno=fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))


def _close_connections() -> None:
    """Closes a fork's copies, which would keep the children alive after the parent's death."""
    for connection in _connections:
        if (descriptor := connection.detach()) >= 0:  # `close` is put off while a file reads it
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_connections)
