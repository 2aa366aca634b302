"""The file that --receipts names."""

import logging
import os
from pathlib import Path

import grpc

from seedspec.errors import RequestError, StartupError

logger = logging.getLogger(__name__)


class ReceiptLog:
    """A file of receipts. It is opened for each line, so it may be renamed away, or shared."""

    def __init__(self, path: Path) -> None:
        self._path = path
        cause = "it is not a regular file"
        try:
            if path.is_file() or not path.exists():
                os.close(self._open())
                return
        except OSError as error:
            cause = str(error.strerror)
        raise StartupError(f"cannot append to --receipts {str(path)!r}: {cause}")

    def append(self, line: str) -> None:
        """Stores a receipt, or raises RequestError: a reply must not pass for recorded when it was
        not.
        """
        try:
            with os.fdopen(self._open(), "ab") as file:
                size = os.fstat(file.fileno()).st_size
                is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a full disk
                file.write((b"\n" if is_torn else b"") + line.encode() + b"\n")
        except OSError as error:
            logger.error("cannot append to %r: %s", str(self._path), error.strerror)
            cause = f"the reply's receipt could not be stored: {error.strerror}"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, cause) from error

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)  # it holds prompts
