"""Reads a user's text file, however their editor saved it."""

import codecs
from pathlib import Path

from buffer.errors import ConfigError


def read_text(path: Path, what: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Line ends become "\\n"."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{what} {path} cannot be read: {error.strerror}. Correct the path.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
