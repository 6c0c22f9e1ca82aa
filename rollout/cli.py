"""What the commands of workers and of the trainer share: arguments, logging, signals and exit codes."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn, TextIO

from buffer.errors import SaltstreamError, first_error, is_disk_full
from buffer.settings import REDIS_URL
from buffer.text import printable
from rollout.variables import PACKAGES

# This environment variable names a file, in which a child process tells the trainer why it failed.
ERROR_FILE = "SALTSTREAM_ERROR_FILE"


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a command. A closing terminal sends SIGHUP, which is left out if `nohup` ignores it."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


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


def _indented(message: str) -> str:
    """Mark each line after the first, so that a user's text in a message cannot pass for a message of ours."""
    return message.replace("\n", "\n  | ")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        return printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{_indented(super().format(record))}")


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
    _replace_closed_streams()
    start_logging()
    error_file = os.environ.pop(ERROR_FILE, None)
    try:
        code = command()
        _flush(sys.stdout)
    except BaseException as caught:
        error = first_error(caught)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(130)
        # The program that reads our output, such as `head`, has exited.
        if isinstance(error, BrokenPipeError):
            os._exit(141)
        if is_disk_full(error):
            error = SaltstreamError(
                f"The disk is full ({error}). Free some space, then run the same command again."
            )
        if not isinstance(error, SaltstreamError):
            raise
        with suppress(OSError):
            print(f"error: {printable(_indented(str(error)))}", file=sys.stderr)
        if error_file:
            with suppress(OSError):
                Path(error_file).write_text(json.dumps([printable(str(error)), error.permanent]))
        code = error.exit_code
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                _flush(stream)
    sys.exit(code or 0)


def _replace_closed_streams() -> None:
    """Open /dev/null in place of each standard stream that is closed, as by `>&-`.

    A new file gets the lowest free descriptor. So the next file that we opened would otherwise become the standard
    output, and receive whatever a library prints.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


def _flush(stream: TextIO) -> None:
    """Flush a stream, and drop what cannot be written. Python would try again as it exits, and fail with code 120."""
    try:
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # Any other error means that the reader or the terminal has gone, which is not a failure of the command.
        if is_disk_full(error):
            raise
