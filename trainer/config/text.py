"""Reads a text file of the user's."""

from pathlib import Path

import webencodings

from buffer.errors import ConfigError


def read_text(path: Path, what: str) -> str:
    """The file is in UTF-8, or in UTF-16 with a byte order mark. Its line ends become "\\n".

    `what` names the file in an error, such as "data.train".
    """
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise ConfigError(f"{what}: {path} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # UTF-16 without a byte order mark often passes for UTF-8, with a zero after each letter.
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    # Files that were joined end to end have a byte order mark where each of them began.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
