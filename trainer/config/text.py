"""Reads a user's text file."""

import io
from pathlib import Path

import webencodings

from buffer.errors import ConfigError


def text_lines(path: Path, what: str) -> list[str]:
    """The file is in UTF-8, or in the encoding that its byte order mark names. Line ends become "\\n"."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise ConfigError(f"{what}: {path} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:  # which is valid UTF-8, but no text has it
        raise ConfigError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    # Files that were joined end to end have byte order marks in the middle too.
    return [line.removeprefix("\ufeff") for line in io.StringIO(text, newline=None)]
