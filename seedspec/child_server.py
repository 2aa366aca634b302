"""`seedspec serve` as a child of the caller, for `LLM`."""

import codecs
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

import psutil

from seedspec.children import describe_exit, read_report, spawn
from seedspec.errors import SeedspecError, StartupError, one_line

_STOP_SECONDS = 20.0  # `serve` gives its own children less
_KEPT_CHARACTERS = 1 << 14


class ChildServer:
    """It ends when it is stopped, and otherwise when the process that started it does."""

    def __init__(
        self, flags: Mapping[str, object], defaults: Mapping[str, object], verbose: bool
    ) -> None:
        """Starts it, and does not wait. `flags` and `defaults` are as `spawn` takes them."""
        self.log = ""  # its end
        self._flags, self._verbose, self._owner = flags, verbose, os.getpid()
        self._process, self._connection = spawn(
            "serve", flags, defaults=defaults, captures_output=True
        )
        self._reader = threading.Thread(target=self._read_log, name="seedspec-log", daemon=True)

    def wait_until_ready(self) -> tuple[str, str]:
        """Returns its gRPC address and its URL, or raises StartupError with the cause."""
        self._reader.start()  # not sooner: it keeps the connection open, until someone calls `stop`
        known = self._next_report()["flags"]
        for name, value in self._flags.items():
            if name not in known and (value is None or value is False):  # it never saw these
                raise StartupError(f"{name}={value}: `seedspec serve --help` lists no such flag")
        ready = self._next_report()
        return ready["address"], ready["url"]

    @property
    def is_ours(self) -> bool:
        """False in a fork of the process that started it."""
        return os.getpid() == self._owner

    def check_running(self) -> None:
        if (code := self._process.poll()) is not None:
            raise SeedspecError(f"`seedspec serve` {describe_exit(code)}")

    def pids(self) -> dict[str, int]:
        """Returns the ids of `serve` and of those of its children that are running, by command."""
        found = {"serve": self._process.pid}
        for child in psutil.Process(self._process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):  # it has just ended
                words = child.cmdline()
                found.setdefault(words[words.index("seedspec_cli") + 1], child.pid)
        return found

    def stop(self) -> None:
        """Ends it, and waits until its children have ended too."""
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        # Any thread may be the one that collects an `LLM`.
        if self._reader.is_alive() and threading.current_thread() is not self._reader:
            self._reader.join(_STOP_SECONDS)  # the log ends with the last child

    def _next_report(self) -> dict[str, Any]:
        report = read_report(self._connection)
        if "error" in report:
            raise StartupError(report["error"])
        if not report:
            self.stop()
            last_line = one_line(self.log.rstrip().rpartition("\n")[2])
            ending = f"`seedspec serve` {describe_exit(self._process.wait())}"
            raise StartupError(f"{ending}: {last_line}" if last_line else ending)
        return report

    def _read_log(self) -> None:
        """Copies through `sys.stderr`, since a notebook shows nothing else."""
        assert self._process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with self._process.stdout as pipe:
            while data := pipe.read(_KEPT_CHARACTERS):
                text = decoder.decode(data)
                self.log = (self.log + text)[-_KEPT_CHARACTERS:]
                if self._verbose and sys.stderr:
                    with contextlib.suppress(OSError, ValueError):  # a full pipe would stop it
                        sys.stderr.write(text)
