"""Text files as people save them: UTF-8 or UTF-16, with any line endings."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from seedspec.errors import SeedspecError, one_line

MAX_LINE_LENGTH = 64 << 20  # characters. No gRPC message is longer.
_PIECE_LENGTH = 64 << 10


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


def read_pieces(path: Path, flag: str) -> Iterator[str]:
    """Yields a file's lines with their newlines, a long line in several pieces.

    A byte that is not UTF-8 comes as a lone surrogate, so that it spoils its own line and no other.
    """
    is_empty = True
    with _reading(path, flag, "surrogateescape") as file:
        while piece := file.readline(_PIECE_LENGTH):
            is_empty = is_empty and not piece.removeprefix("\ufeff").strip()
            yield piece
    if is_empty:
        raise SeedspecError(f"{flag} {str(path)!r} is empty")


def read_lines(path: Path, flag: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped, with their numbers.

    It raises at a line that is too long, having read no more of it than the limit.
    """
    number, held, length = 1, list[str](), 0
    for piece in chain(read_pieces(path, flag), "\n"):
        held.append(piece)
        length += len(piece)
        if length - piece.endswith("\n") > MAX_LINE_LENGTH:
            raise SeedspecError(
                f"line {number} of {flag}: is longer than {MAX_LINE_LENGTH} characters"
            )
        if piece.endswith("\n"):
            text = "".join(held).removeprefix("\ufeff").strip()  # joined files may each have a BOM
            held, length = [], 0
            if text:
                yield number, text
            number += 1


def check_destination(path: Path | None) -> None:
    """Raises if the file can't be written: now, and not after an hour of measuring."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise SeedspecError(f"cannot write {str(path)!r}: it is not a file in a folder")


def write_json(path: Path, value: object) -> None:
    try:
        path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")
    except OSError as error:
        raise SeedspecError(f"cannot write the results: {one_line(error)}") from error
