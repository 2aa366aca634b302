"""The file that --receipts names."""

import contextlib
import logging
import os
import tempfile
import threading
from pathlib import Path

import grpc

from seedspec.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

_PROBE_BYTES = 4096


class ReceiptLog:
    """A file of receipts. It is opened for each line, so it may be renamed away, or shared."""

    def __init__(self, path: Path) -> None:
        self.problem = ""  # why receipts can't be stored, while they can't
        self._path = path
        self._probe_bytes = _PROBE_BYTES
        self._lock = threading.Lock()
        cause = "it is not a regular file"
        try:
            if path.is_file() or not path.exists():
                os.close(self._open(os.O_CREAT))
                return
        except OSError as error:
            cause = str(error.strerror)
        raise StartupError(f"cannot append to --receipts {str(path)!r}: {cause}")

    def append(self, line: str) -> None:
        """Stores a receipt, or raises RequestError: a reply must not pass for recorded when it was
        not.
        """
        with self._lock:
            try:
                with os.fdopen(self._open(os.O_CREAT), "ab") as file:
                    size = os.fstat(file.fileno()).st_size
                    # A full disk leaves a line torn.
                    is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                    file.write((b"\n" if is_torn else b"") + line.encode() + b"\n")
            except OSError as error:
                self._probe_bytes = max(len(line) + 2, _PROBE_BYTES)
                self._note(error)
                raise RequestError(grpc.StatusCode.UNAVAILABLE, self.problem) from error

    def probe(self) -> None:
        """Sets `problem` by whether a receipt could be stored now. It leaves the file as it is."""
        with self._lock:
            try:
                self._try_a_write()
            except OSError as error:
                self._note(error)
            else:
                if self.problem:
                    logger.info("receipts can be appended to %r again", str(self._path))
                self.problem, self._probe_bytes = "", _PROBE_BYTES

    def _try_a_write(self) -> None:
        """Opens the file, and writes at its length in a nameless one beside it.

        That meets a full disk, a quota and a limit on a file's size as an append would.
        """
        size = None
        with contextlib.suppress(FileNotFoundError), os.fdopen(self._open(), "ab") as file:
            os.write(file.fileno(), b"")
            size = os.fstat(file.fileno()).st_size
        folder = Path(os.path.realpath(self._path)).parent
        if size is None or os.access(folder, os.W_OK):  # it may have been given only the file
            with tempfile.TemporaryFile(dir=folder) as beside:
                beside.seek(size or 0)
                beside.write(bytes(self._probe_bytes))

    def _note(self, error: OSError) -> None:
        if not self.problem:
            logger.error("cannot append to %r: %s", str(self._path), error.strerror)
        self.problem = f"a reply's receipt could not be stored: {error.strerror}"

    def _open(self, flags: int = 0) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | flags, 0o600)  # it holds prompts
