"""Reads a user's text file, however their editor saved it."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from buffer.errors import ConfigError

_UNDECODED = re.compile("[\udc80-\udcff\0]")


def text_lines(path: Path, what: str, longest: int | None = None) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte order mark. Line ends become "\\n". A line over `longest` is not read on."""
    try:
        with path.open("rb") as raw:
            encoding = (
                "utf-16" if raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            )
            file = io.TextIOWrapper(raw, encoding, "surrogateescape")
            for number in itertools.count(1):
                line = file.readline(longest or -1)
                if not line:
                    return
                if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                    raise ConfigError(
                        f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                    )
                if len(line) == longest:
                    raise ConfigError(
                        f"{path}, line {number}: the line has over {longest} characters. Shorten it."
                    )
                yield line.removeprefix("\ufeff")  # joined files have one in the middle
    except OSError as error:
        raise ConfigError(f"{what}: {path} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not valid UTF-16. Save the file as UTF-8.") from None
