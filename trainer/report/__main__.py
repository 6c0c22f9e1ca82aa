"""Writes report.html in a run folder. The run may be going on, stopped or finished."""

from pathlib import Path

from buffer.cli import command_parser, printable, run_command
from buffer.errors import SaltstreamError
from trainer.report.page import render
from trainer.storage.identity import REPORT


def main() -> None:
    parser = command_parser("trainer.report", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    run_dir = parser.parse_args().run_dir
    page, unfinished = render(run_dir), run_dir / f".{REPORT}"
    try:
        unfinished.write_text(page, encoding="utf-8")
        unfinished.replace(run_dir / REPORT)
    except OSError as error:
        raise SaltstreamError(f"Cannot write {run_dir / REPORT}: {error.strerror}. Correct that.") from None
    print(printable(str(run_dir / REPORT)))


run_command(main)
