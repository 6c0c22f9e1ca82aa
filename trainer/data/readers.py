"""Rows from a prompt file or a Hub dataset, each with its place for error messages."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.images import COLUMNS
from rollout.limits import LARGEST_RAW_ROW
from trainer.config.text import read_lines
from trainer.data.parquet import read_parquet
from trainer.data.tables import read_table

Rows = Iterator[tuple[str, Any]]

# A Hub dataset, as in "openai/gsm8k", "openai/gsm8k:main@test" or "gsm8k:main".
_HUB = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w.-]+|[^:@]+?(?=[:@]))(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?"
)
_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq")

# The first bytes of a Parquet file, and those of a .zip or .xlsx, an .xls and a .gz.
_PARQUET = b"PAR1"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")

_NOT_SPACE = re.compile(r"\S")


def read_rows(setting: str, source: str, prompt_columns: Collection[str]) -> Rows:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _hub(setting, str(path), None, None)
    if not path.exists() and suffix not in _FILES and (hub := _HUB.fullmatch(source)):
        return _hub(setting, hub["name"], hub["subset"], hub["split"])

    first_bytes = _first_bytes(path)
    if first_bytes.startswith(_ARCHIVES):
        raise ConfigError(f"{path} is a workbook or an archive. Save or unpack it as CSV or JSON Lines.")
    if suffix in (".parquet", ".pq") or first_bytes == _PARQUET:
        return read_parquet(path)
    # A .json file may have all of its rows on one line.
    lines = read_lines(path, setting, None if suffix == ".json" else LARGEST_RAW_ROW)
    if suffix in (".csv", ".tsv"):
        return read_table(path, lines, prompt_columns)
    return _json(path, lines, prompt_columns)


def numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _first_bytes(path: Path) -> bytes:
    """Empty for a pipe, which can be read only once, and for a file that its reader will fail to open."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    return b""


def _json(path: Path, lines: list[str], prompt_columns: Collection[str]) -> Rows:
    """A file of JSON holds either one row after another, as JSON Lines does, or a single value with all the rows."""
    values = _json_values(path, lines)
    first_two = list(itertools.islice(values, 2))
    match first_two:
        case [(_, list() as rows)]:
            return numbered(rows)
        # One line of JSON Lines is a row, whatever it holds.
        case [(_, dict() as only)] if (
            path.suffix.lower() == ".json" or sum(map(bool, map(str.strip, lines))) > 1
        ):
            return numbered(_rows_of_object(path, only, prompt_columns))
    return itertools.chain(first_two, values)


def _json_values(path: Path, lines: list[str]) -> Rows:
    """Each value of the file, with the line on which it begins."""
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError):
            # From here on a value may span lines, so they are joined. That takes several times the memory.
            yield from _spanning_values(path, "".join(lines[number - 1 :]), number)
            return


def _spanning_values(path: Path, text: str, first_line: int) -> Rows:
    decoder = json.JSONDecoder()
    line, start, end = first_line, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            wrong_line = first_line + text.count("\n", 0, min(error.pos, len(text.rstrip())))
            inside = f", in the value that begins on line {line}" if wrong_line != line else ""
            raise ConfigError(
                f"{path}, line {wrong_line}: not JSON ({error.msg}{inside}). Write one object a line, or one "
                "list of objects."
            ) from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{path}, line {line}: not JSON (too large). Make the row smaller.") from None
        yield f"line {line}", value


def _rows_of_object(path: Path, fields: dict[str, Any], prompt_columns: Collection[str]) -> list[Any]:
    """The rows of a file that is a single object.

    {"version": 1, "data": [{...}, {...}]}       the rows of "data"
    {"prompt": "Why?", "answer": "7"}            that one row
    {"prompt": "Why?", "data": [{...}, {...}]}   refused, since it could be either
    {"prompt": {"0": "Why?", "1": "How?"}}       refused: this is how pandas writes columns by default
    """
    lists = [value for value in fields.values() if value and isinstance(value, list)]
    # A list of messages is a column of a row, and no list of rows.
    lists = [rows for rows in lists if isinstance(rows[0], dict) and "role" not in rows[0]]
    has_prompt = any(
        name.strip().lower() in prompt_columns and [value] != lists for name, value in fields.items()
    )
    if len(lists) == 1 and not has_prompt:
        return lists[0]
    if not lists and not all(isinstance(value, dict) for value in fields.values()):
        return [fields]
    raise ConfigError(
        f"{path} must hold one list of rows, and it is an object with the keys {', '.join(fields):.200}. Save the "
        "list alone, or put a single row in [ ]. From pandas, write the file with orient='records'."
    )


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
    # The Hub's client, pyarrow and datasets each raise errors of their own.
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"{setting}: {name} is not a file, and cannot be loaded as a dataset ({reason}). Correct the path, or "
            "name a Hub dataset as owner/name[:subset][@split]."
        ) from None
    # Images stay the files that they were stored as. Decoding a JPEG and saving it again would make it far larger.
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image) and column.lower() in COLUMNS:
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image) and column.lower() in COLUMNS:
            dataset = dataset.cast_column(column, datasets.Sequence(datasets.Image(decode=False)))
    yield from numbered(dataset)
