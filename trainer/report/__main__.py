"""Writes report.html in a run folder. The run may be going on, stopped or finished.

With several runs, it compares them in comparison.html, in the first one's folder.
"""

from pathlib import Path

from buffer.errors import ConfigError, SaltstreamError
from buffer.text import printable
from rollout.cli import command_parser, run_command
from trainer.report.comparison import compare
from trainer.report.page import render
from trainer.run_folder.folder import WriteFailed
from trainer.run_folder.layout import REPORT

COMPARISON = "comparison.html"


def main() -> None:
    parser = command_parser("trainer.report", __doc__)
    parser.add_argument("run_dirs", metavar="RUN_DIR", type=Path, nargs="+")
    parser.add_argument("--output", metavar="FILE.html", type=Path, help="write the page here instead")
    arguments = parser.parse_intermixed_args()
    first, *others = arguments.run_dirs
    output = arguments.output or first / (COMPARISON if others else REPORT)
    if output.suffix != ".html":
        raise ConfigError(f"--output {output} does not end in .html. Give a name such as {COMPARISON}.")
    if others and output.name == REPORT:
        raise ConfigError(f"{REPORT} is the name of a run's own report. Give --output another name.")
    page = compare(arguments.run_dirs) if others else render(first)
    unfinished = output.with_name(f".{output.name}")
    try:
        unfinished.write_text(page, encoding="utf-8")
        unfinished.replace(output)
    except OSError as error:
        raise SaltstreamError(
            f"{WriteFailed(output, error).problem}, or choose a place with --output."
        ) from None
    print(printable(str(output)))


run_command(main)
