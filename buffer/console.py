"""What every command shares: logging, exit codes, and text that is safe to show."""

import logging
import re
import sys
from collections.abc import Callable
from typing import NoReturn

from buffer.errors import SaltstreamError, first_error

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]*")


def printable(text: str) -> str:
    """Escape what a terminal would obey instead of showing. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_password(url: str) -> str:
    return _CREDENTIALS.sub("", url if "://" in url else url.rpartition("@")[2])


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        return printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}")


def run_command(command: Callable[[], int | None]) -> NoReturn:
    """Run a command line's body, and turn a known failure into one message and an exit code."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("buffer", "rollout", "trainer", "__main__"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        code = command()
    except BaseException as caught:
        error = first_error(caught)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(130)
        if not isinstance(error, SaltstreamError):
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        code = error.exit_code
    sys.exit(code or 0)
