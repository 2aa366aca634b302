"""Text files as people save them: UTF-8 or UTF-16, with any line endings."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seedspec.errors import SeedspecError, one_line


@contextmanager
def _reading(path: Path, flag: str, errors: str) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as file:
            is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors)
    except (OSError, UnicodeError) as error:
        raise SeedspecError(f"cannot read {flag}: {one_line(error)}") from error


def read_text_file(path: Path, flag: str) -> str:
    with _reading(path, flag, "strict") as file:
        text = file.read()
    if not text.strip():
        raise SeedspecError(f"{flag} {str(path)!r} is empty")
    return text


def read_lines(path: Path, flag: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped, with their numbers.

    A byte that is not UTF-8 comes as a lone surrogate, so that it spoils its own line and no other.
    """
    is_empty = True
    with _reading(path, flag, "surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix("\ufeff").strip():  # each of joined files may have a BOM
                is_empty = False
                yield number, text
    if is_empty:
        raise SeedspecError(f"{flag} {str(path)!r} is empty")


def check_destination(path: Path | None) -> None:
    """Raises if the file can't be written: now, and not after an hour of measuring."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise SeedspecError(f"cannot write {str(path)!r}: it is not a file in a folder")


def write_json(path: Path, value: object) -> None:
    try:
        path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")
    except OSError as error:
        raise SeedspecError(f"cannot write the results: {one_line(error)}") from error
