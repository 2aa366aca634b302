"""The output: a row for each job, in order. It is all the state that a run has.

Users keep these files: a change to a row needs a new version, and earlier ones must still open.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from seedspec.errors import SeedspecError, one_line

VERSIONS = (1, 2)
_SINCE_VERSION_2 = {"reasoning_content", "reasoning_tokens", "seed"}  # of a choice, or its usage
_START = b'{"batch_version":'


class RowFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._length = 0  # of its whole rows

    def stored(self) -> Iterator[dict[str, Any]]:
        """Yields the rows that the file already has.

        A last row that an interruption cut short is left out. Any other stray text is an error,
        since the file may be something else.
        """
        self._file.seek(0)
        for number, line in enumerate(iter(self._next_line, b""), 1):
            if not line.endswith(b"\n") and _may_start_a_row(line):
                return
            yield _parse(number, line)
            self._length += len(line)

    def _next_line(self) -> bytes:
        """Returns the next line, or only its start if that shows that it is no row."""
        start = self._file.readline(len(_START))
        if start.endswith(b"\n") or not _may_start_a_row(start):
            return start
        return start + self._file.readline()

    def cut_torn_row(self) -> None:
        """Removes a last row that was cut short.

        Call it once all the stored ones have been read.
        """
        self._file.truncate(self._length)

    def append(self, row: Mapping[str, Any]) -> None:
        line = json.dumps({"batch_version": _least_version(row), **row}, separators=(",", ":"))
        self._file.write(line.encode() + b"\n")
        self._file.flush()


def _least_version(row: Mapping[str, Any]) -> int:
    """Returns the first version that has all of a row's fields."""
    names = {name for choice in row.get("choices", ()) for name in (*choice, *choice["usage"])}
    return 2 if names & _SINCE_VERSION_2 else 1


def _may_start_a_row(data: bytes) -> bool:
    return _START.startswith(data.rstrip(b"\0")[: len(_START)])  # a power cut can leave zeros


def _parse(number: int, line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line) if line.startswith(_START) and line.endswith(b"}\n") else None
    except (ValueError, RecursionError):
        row = None
    if row is None or (
        row["batch_version"] in VERSIONS and type(row.get("run_seed", 0)) is not int
    ):
        raise SeedspecError(
            f"line {number} of --output is not a row as a batch writes it; name a new file"
        )
    if row["batch_version"] not in VERSIONS:
        raise SeedspecError(
            f"line {number} of --output has batch_version {one_line(row['batch_version'], 20)}, "
            f"and this release reads up to {VERSIONS[-1]}"
        )
    return dict(row)


def count_rows(path: Path) -> int:
    """Returns how many rows an output seems to have. `open_rows` says what is wrong with one."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return sum(it.count(b"\n") for it in iter(partial(file.read, 1 << 20), b""))
    return 0


@contextmanager
def open_rows(path: Path) -> Iterator[RowFile]:
    try:
        if path.exists() and not path.is_file():
            raise SeedspecError(f"--output {str(path)!r} is not a regular file")
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield RowFile(file)
            os.fsync(file.fileno())
    except BlockingIOError as error:
        raise SeedspecError(f"another run is writing {str(path)!r}") from error
    except OSError as error:
        raise SeedspecError(f"cannot write --output {str(path)!r}: {error.strerror}") from error
