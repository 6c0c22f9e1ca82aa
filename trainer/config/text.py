"""Reads a text file of the user's."""

import io
from pathlib import Path

import webencodings

from buffer.errors import ConfigError
from rollout.limits import MAX_TEXT


def read_text(path: Path, what: str) -> str:
    return "".join(read_lines(path, what))


def read_lines(path: Path, what: str, longest: int | None = None) -> list[str]:
    """The file is in UTF-8, or in UTF-16 with a byte order mark. Its line ends become "\\n".

    `what` names the file in an error, such as "data.train". It is read a line at a time, so that a binary file or an
    enormous row is refused before it fills the memory.
    """
    lines: list[str] = []
    try:
        with path.open("rb") as file:
            _, encoding = webencodings.decode(file.peek(4)[:4], "utf-8")
            text = io.TextIOWrapper(file, encoding.codec_info.name)
            while line := text.readline(longest or -1):
                if len(line) == longest:
                    raise ConfigError(
                        f"{path}, line {len(lines) + 1}: the line has over {longest} characters, and the limit for "
                        f"a row is {MAX_TEXT}. Shorten it."
                    )
                # UTF-16 without a byte order mark often passes for UTF-8, with a zero after each letter.
                if "\0" in line:
                    raise ConfigError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
                # Files that were joined end to end have a byte order mark where each of them began.
                lines.append(line.removeprefix("\ufeff"))
    except OSError as error:
        raise ConfigError(f"{what}: {path} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError as error:
        number = len(lines) + error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return lines
