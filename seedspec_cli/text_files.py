"""Text files as people save them."""

import codecs
from pathlib import Path

from seedspec.errors import SeedspecError, one_line


def read_text_file(path: Path, flag: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with every line ending made a newline."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SeedspecError(f"cannot read {flag}: {one_line(error)}") from error
    if not text.strip():
        raise SeedspecError(f"{flag} {str(path)!r} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
