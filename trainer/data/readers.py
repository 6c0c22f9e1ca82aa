"""Rows from a prompt file or a Hub dataset, each with its place for error messages."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.limits import LARGEST_RAW_ROW
from trainer.config.text import text_lines
from trainer.data.parquet import read_parquet
from trainer.data.tables import read_table

Rows = Iterator[tuple[str, Any]]

_HUB = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w.-]+|[^:@]+?(?=[:@]))(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?"
)
_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq")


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
                return read_parquet(path)
            if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic.startswith(b"\x1f\x8b"):
                raise ConfigError(
                    f"{path} is a workbook or an archive. Save or unpack it as CSV or JSON Lines."
                )
    if path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        return read_table(setting, path, prompt_columns)
    return _json(setting, path)


def _json(setting: str, path: Path) -> Rows:
    """JSON Lines, or one document: a list of rows, or an object with a single such list."""
    text = text_lines(path, setting, None if path.suffix.lower() == ".json" else LARGEST_RAW_ROW)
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
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        place, reason = line or getattr(error, "lineno", 1), getattr(error, "msg", "too large")
        fix = "Write one object a line" if line else "Write a list of objects, or one object a line"
        raise ConfigError(f"{path}, line {place}: not JSON ({reason}). {fix}.") from None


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
