"""Rows from CSV and TSV files, as spreadsheets, pandas and people write them."""

import ast
import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.limits import MAX_TEXT

log = logging.getLogger(__name__)

# These columns hold a table. A file has it as JSON in one cell, or in columns such as `reward_spec.ground_truth`.
_NESTED = ("reward_spec", "reward_model", "extra_info")
# The header must be among this many lines at the top.
_HEADER_LINES = 30


def read_table(path: Path, lines: list[str], prompt_columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Every cell stays text, so `007` stays `007`. Only cells of nested columns are parsed."""
    csv.field_size_limit(MAX_TEXT)
    if not any(line.strip() for line in lines[:_HEADER_LINES]):
        return
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    delimiter, skipped = _find_header(lines[:_HEADER_LINES], delimiters, prompt_columns)
    lines = lines[skipped:]
    # If the header is written as "a, b, c", the space after each delimiter is not part of the cells.
    spaced = 0 < lines[0].count(f"{delimiter} ") == lines[0].count(delimiter)
    as_typed = delimiter == "\t" and _quotes_are_text(lines)
    quoting: Any = csv.QUOTE_NONE if as_typed else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced, quoting=quoting)
    line, warned = skipped + 1, False
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise csv.Error(f"the column {repeated[0]!r} is there twice")
        width = _width(names)
        while True:
            start = reader.line_num
            line = skipped + start + 1
            if (cells := next(reader, None)) is None:
                return
            # Empty rows are skipped, and so is the header where it comes again in files that were joined.
            if not _width(cells) or [cell.strip() for cell in cells] == names:
                continue
            if not _fits(cells, width):
                raise csv.Error(f"it has {len(cells)} cells for {width} columns")
            if not warned and _look_like_rows(lines[start : reader.line_num], delimiter, width, spaced):
                warned = True
                log.warning(
                    f"{path}, line {line}: a quote opens a cell that runs to line {skipped + reader.line_num}, so "
                    "these lines are read as one row, though each looks like a row. If the quote is part of the "
                    'text, write it twice and quote the cell, as in """Hello".'
                )
            yield f"line {line}", _row(names, cells, prompt_columns)
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: {error}. Quote any cell that holds {delimiter!r} or a quote."
        ) from None


def _row(names: list[str], cells: list[str], prompt_columns: Collection[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        outer, _, inner = name.partition(".")
        if inner and outer.lower() in _NESTED:
            row.setdefault(outer, {})[inner.lower() if inner.isupper() else inner] = cell
        elif name.lower() in (*_NESTED, *prompt_columns):
            row[name] = _nested(cell, dict if name.lower() in _NESTED else list)
        elif name:
            row[name] = cell
    return row


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that spreadsheets leave at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _fits(cells: list[str], width: int) -> bool:
    return _width(cells) <= width <= len(cells)


def _look_like_rows(lines: list[str], delimiter: str, width: int, spaced: bool = False) -> bool:
    """Whether each of the lines that quotes have joined into one row would be a whole row by itself."""
    if len(lines) == 1 or width == 1:
        return False
    # A comma before a space is punctuation, and a tab at the start of a line is indentation.
    separator = re.escape(delimiter) + ("" if spaced or delimiter == "\t" else "(?! )")
    rows = [re.split(separator, line) for line in lines if line.strip()]
    return all(_fits(cells, width) and cells[0].strip() for cells in rows)


def _quotes_are_text(lines: list[str]) -> bool:
    """Spreadsheets and pandas quote a TSV's cells as in CSV. People and scripts just put tabs between them.

    A file is of the second kind if each line is a whole row, and reading it as the first fails or joins rows.
    """
    width = _width(lines[0].split("\t"))
    if '"' in lines[0] or not all(_fits(line.split("\t"), width) for line in lines if line.strip()):
        return False
    reader, start = csv.reader(lines, delimiter="\t", strict=True), 0
    with suppress(csv.Error):
        for _ in reader:
            if _look_like_rows(lines[start : reader.line_num], "\t", width):
                return True
            start = reader.line_num
        return False
    return True


def _find_header(top: list[str], delimiters: str, prompt_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many lines come before the header.

    The header is the first line that names a prompt column, or failing that the first with several cells. In this
    file the delimiter is ";", and two lines come before the header:

        Sums, 2nd try

        question;answer
        1 + 1?;2
    """

    def names(line: str, delimiter: str) -> list[str]:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            return [cell.strip().lower() for cell in cells if cell.strip()]
        return []

    guesses = [
        (index, delimiter, names(line, delimiter))
        for index, line in enumerate(top)
        for delimiter in delimiters
    ]

    def is_data(index: int, cells: list[str]) -> bool:
        """Whether a line with a cell such as "question" is a row of a table that has begun above it.

        Under the header "sentence,kind", the line "Where is it?,question" is such a row.
        """
        # In a table of one column, only a blank line can tell the notes above it from its rows.
        if len(cells) == 1 and index and top[index - 1].removeprefix("sep=").strip(f"{delimiters} \n"):
            return True
        if len(cells) == 2 and all(cell in (*prompt_columns, *_NESTED, "answer", "id") for cell in cells):
            return False
        # Two names after a blank line are a header. The blank line has ended notes such as "Author,Ada".
        if (
            len(cells) == 2
            and all(map(str.isidentifier, cells))
            and not top[index - 1].strip(f"{delimiters} \n")
        ):
            return False
        return any(
            above < index
            and len(others) >= max(2, len(cells))
            # A title, such as "Sums, 2nd try", has a space after its comma, and the table's lines have none.
            and not (f"{delimiter} " in top[above] and f"{delimiter} " not in top[index])
            for above, delimiter, others in guesses
        )

    named = [g for g in guesses if any(name in prompt_columns for name in g[2]) and not is_data(g[0], g[2])]
    # A title has only one cell.
    several = [guess for guess in named or guesses if len(guess[2]) > 1]
    candidates = several or named or [guess for guess in guesses if guess[2]] or guesses
    index, delimiter, _ = min(candidates, key=lambda guess: (guess[0], -len(guess[2])))
    return delimiter, index


def _nested(cell: str, wanted: Any) -> Any:
    """Messages or a table, written as JSON or as pandas writes them. Other text stays text."""
    text = cell.strip()
    if text.startswith("[" if wanted is list else "{"):
        for parse, source in ((json.loads, text), (ast.literal_eval, text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(source)
                right_type = isinstance(value, wanted) and value
                if right_type and (wanted is dict or all("role" in dict(message) for message in value)):
                    return value
        if re.match(r"""\[\s*\{\s*["'](role|content)["']""", text):
            raise csv.Error("a cell starts like a list of messages, and is not valid JSON")
    return cell
