"""Rows from a prompt file or a Hub dataset, each with its place for error messages."""

import ast
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.messages import MAX_TEXT
from trainer.config.text import text_lines

Rows = Iterator[tuple[str, Any]]

_HUB = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w.-]+|[^:@]+?(?=[:@]))(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?"
)
_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq")
_NESTED = ("reward_spec", "reward_model", "extra_info")
_HEADER_LINES = 30
LONGEST_LINE = 6 * MAX_TEXT  # JSON may spell a character as \uXXXX


def read_rows(setting: str, source: str, prompt_columns: Collection[str]) -> Rows:
    path = Path(source).expanduser()
    hub = _HUB.fullmatch(source)
    if path.is_dir():
        return _hub(setting, str(path), None, None)
    if hub and not path.exists() and path.suffix.lower() not in _FILES:
        return _hub(setting, hub["name"], hub["subset"], hub["split"])
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                magic = file.read(4)
            if magic == b"PAR1":
                return _parquet(path)
            if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic.startswith(b"\x1f\x8b"):
                raise ConfigError(
                    f"{path} is a workbook or an archive. Save or unpack it as CSV or JSON Lines."
                )
    if path.suffix.lower() in (".parquet", ".pq"):
        return _parquet(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        return _table(setting, path, prompt_columns)
    return _json(setting, path)


def _json(setting: str, path: Path) -> Rows:
    """JSON Lines, or one document: a list of rows, or an object with a single such list."""
    text = text_lines(path, setting)
    lines = (item for item in enumerate(text, 1) if item[1].strip())
    first = list(itertools.islice(lines, 2))
    opening = first[0][1].strip() if first else ""
    # A file named .json may still be JSON Lines: its first line is then a whole object, and more follow.
    json_document = path.suffix.lower() == ".json" and first and not (first[1:] and opening.endswith("}"))
    if opening.startswith("[") or opening == "{" or json_document:
        document = _parse("".join(text), path, None)
        if isinstance(document, dict):
            lists = [value for value in document.values() if isinstance(value, list) and value]
            lists = [rows for rows in lists if isinstance(rows[0], dict) and "role" not in rows[0]]
            by_column = all(isinstance(value, dict) for value in document.values())
            document = None if by_column or lists[1:] else lists[0] if lists else [document]
        if not isinstance(document, list):
            raise ConfigError(
                f"{path} must hold one list of rows. From pandas, write it with orient='records'."
            )
        yield from ((f"row {number}", row) for number, row in enumerate(document, 1))
    else:
        for number, line in itertools.chain(first, lines):
            yield f"line {number}", _parse(line, path, number)


def _parse(text: str, path: Path, line: int | None) -> Any:
    if line and len(text) > LONGEST_LINE:
        raise ConfigError(f"{path}, line {line}: the line has over {LONGEST_LINE} characters. Shorten it.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        place, reason = line or getattr(error, "lineno", 1), getattr(error, "msg", "too large")
        fix = "Write one object a line" if line else "Write a list of objects, or one object a line"
        raise ConfigError(f"{path}, line {place}: not JSON ({reason}). {fix}.") from None


def _table(setting: str, path: Path, prompt_columns: Collection[str]) -> Rows:
    """Every cell stays text, so `007` stays `007`. Only cells of nested columns are parsed."""
    csv.field_size_limit(MAX_TEXT)
    lines = iter(text_lines(path, setting))
    top = list(itertools.islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in top):
        return
    delimiter, skipped = _find_header(top, prompt_columns)
    spaced = 0 < top[skipped].count(f"{delimiter} ") == top[skipped].count(delimiter)  # as in "a, b, c"
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    line = skipped + 1
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise csv.Error(f"the column {repeated[0]!r} is there twice")
        width = max((index + 1 for index, name in enumerate(names) if name), default=0)
        while True:
            line = skipped + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise csv.Error(f"it has {len(cells)} cells for {width} columns")
            row: dict[str, Any] = {}
            for name, cell in zip(names, cells, strict=False):
                outer, _, inner = name.partition(".")
                if inner and outer.lower() in _NESTED:
                    row.setdefault(outer, {})[inner.lower() if inner.isupper() else inner] = cell
                elif name.lower() in (*_NESTED, *prompt_columns):
                    row[name] = _nested(cell, dict if name.lower() in _NESTED else list)
                elif name:
                    row[name] = cell
            yield f"line {line}", row
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: {error}. Quote any cell that holds {delimiter!r} or a quote."
        ) from None


def _find_header(top: list[str], prompt_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many lines come before the header."""

    def names(line: str, delimiter: str) -> list[str]:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            return [cell.strip().lower() for cell in cells if cell.strip()]
        return []

    guesses = [
        (index, delimiter, names(line, delimiter)) for index, line in enumerate(top) for delimiter in ",;\t|"
    ]
    named = [guess for guess in guesses if any(name in prompt_columns for name in guess[2])]
    # A line is data, even if it holds a column's name, when an earlier line has at least as many cells.
    named = [
        g for g in named if not any(i < g[0] and d == g[1] and len(n) >= len(g[2]) > 2 for i, d, n in guesses)
    ]
    several = [guess for guess in named or guesses if len(guess[2]) > 1]  # a title has one cell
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


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(
            f"{path} cannot be read as Parquet ({error}). Correct the path, or write it again."
        ) from None


def _hub(setting: str, name: str, subset: str | None, split: str | None) -> Rows:
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            f'{setting}: there is no file {name}. To read a Hub dataset or a folder, run: pip install ".[hub]"'
        ) from None
    split = split or ("test" if setting == "data.eval" else "train")
    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the Hub client, pyarrow and datasets each have their own
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"{setting}: {name} is not a file, and cannot be loaded as a dataset ({reason}). Correct the path, or "
            "name a Hub dataset as owner/name[:subset][@split]."
        ) from None
    yield from ((f"row {number}", row) for number, row in enumerate(dataset, 1))
