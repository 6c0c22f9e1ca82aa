"""What every command shares: arguments, logging, exit codes, and text that is safe to show."""

import argparse
import atexit
import functools
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from buffer.errors import SaltstreamError, first_error
from buffer.settings import REDIS_URL

PACKAGES = ("buffer", "rollout", "trainer")
# This environment variable names a file, in which a child process tells the trainer why it failed.
ERROR_FILE = "SALTSTREAM_ERROR_FILE"

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]*")


def printable(text: str) -> str:
    """Escape what a terminal would obey instead of showing. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_password(url: str) -> str:
    return _CREDENTIALS.sub("", url if "://" in url else url.rpartition("@")[2])


def shortened(text: str, most: int) -> str:
    """Cut from the middle: tracebacks and prompts say most at their two ends."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def python_path(*, same_python: bool = False) -> str:
    """A PYTHONPATH under which a child finds these packages, and keeps its own torch and the like.

    When installed from a wheel, our packages lie among all of this Python's libraries, which would shadow
    another Python's own. Such a child gets a temporary folder that holds links to our three packages alone.
    """
    root = Path(__file__).absolute().parents[1]  # not resolve(), which would follow those links
    ours = str(root)
    if any(root.glob("saltstream-*.dist-info")):
        ours = "" if same_python else _links_to_packages(root)
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), ours]))


@functools.cache
def _links_to_packages(root: Path) -> str:
    folder = tempfile.mkdtemp(prefix="saltstream-packages-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for package in PACKAGES:
        Path(folder, package).symlink_to(root / package)
    return folder


def version() -> str:
    try:
        return f"saltstream {metadata.version('saltstream')}"
    except metadata.PackageNotFoundError:
        return "saltstream (not installed)"


def command_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {module}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=version())
    return parser


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    url = os.environ.get(REDIS_URL)
    parser.add_argument(
        "--redis",
        metavar="URL",
        default=url,
        required=not url,
        help=f"the run's Redis (default: ${REDIS_URL})",
    )
    parser.add_argument("--run", metavar="NAME", required=True, help="the trainer's run.name")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        return printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}")


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in (*PACKAGES, "__main__"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def run_command(command: Callable[[], int | None]) -> NoReturn:
    """Run a command line's body, and turn a known failure into one message and an exit code."""
    start_logging()
    error_file = os.environ.pop(ERROR_FILE, None)
    try:
        code = command()
    except BaseException as caught:
        error = first_error(caught)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(130)
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            os._exit(141)
        if not isinstance(error, SaltstreamError):
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if error_file:
            with suppress(OSError):
                Path(error_file).write_text(json.dumps([printable(str(error)), error.permanent]))
        code = error.exit_code
    sys.exit(code or 0)
