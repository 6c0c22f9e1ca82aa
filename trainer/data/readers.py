"""Rows from a prompt file or a Hub dataset, each with its place for error messages."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError
from rollout.limits import LARGEST_RAW_ROW, MAX_TEXT
from trainer.config.text import read_text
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
    if suffix != ".json":
        _refuse_long_lines(path)
    text = read_text(path, setting)
    if suffix in (".csv", ".tsv"):
        return read_table(path, text, prompt_columns)
    return _json(path, text, prompt_columns)


def numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _first_bytes(path: Path) -> bytes:
    """Empty for a pipe, which can be read only once, and for a file that its reader will fail to open."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    return b""


def _refuse_long_lines(path: Path) -> None:
    """This reads a line at a time, so that a file with an enormous row is refused before it fills the memory."""
    with suppress(OSError):
        if not path.is_file():
            return
        with path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, LARGEST_RAW_ROW), b""), 1):
                if len(line) == LARGEST_RAW_ROW:
                    raise ConfigError(
                        f"{path}, line {number}: the line has over {LARGEST_RAW_ROW} bytes, and the limit for a "
                        f"row is {MAX_TEXT}. Shorten it."
                    )


def _json(path: Path, text: str, prompt_columns: Collection[str]) -> Rows:
    """A file of JSON holds either one row after another, as JSON Lines does, or a single list of rows."""
    values = _json_values(path, text)
    first_two = list(itertools.islice(values, 2))
    match first_two:
        case [(_, list() as rows)]:
            return numbered(rows)
        case [(_, dict() as only)] if path.suffix.lower() == ".json" and not _has_prompt(
            only, prompt_columns
        ):
            return numbered(_list_inside(path, only))
    return itertools.chain(first_two, values)


def _json_values(path: Path, text: str) -> Rows:
    """Each value of the text, with the line on which it begins."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            wrong_line = text.count("\n", 0, min(error.pos, len(text.rstrip()))) + 1
            inside = f", in the value that begins on line {line}" if wrong_line != line else ""
            raise ConfigError(
                f"{path}, line {wrong_line}: not JSON ({error.msg}{inside}). Write one object a line, or one "
                "list of objects."
            ) from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{path}, line {line}: not JSON (too large). Make the row smaller.") from None
        yield f"line {line}", value


def _has_prompt(fields: dict[str, Any], prompt_columns: Collection[str]) -> bool:
    # By default pandas writes {"prompt": {"0": ..., "1": ...}}, which is a whole column and no prompt.
    return any(
        name.strip().lower() in prompt_columns and not isinstance(value, dict)
        for name, value in fields.items()
    )


def _list_inside(path: Path, wrapper: dict[str, Any]) -> list[Any]:
    """The rows of a file such as {"version": 1, "data": [{...}, {...}]}."""
    lists = [value for value in wrapper.values() if value and isinstance(value, list)]
    lists = [rows for rows in lists if isinstance(rows[0], dict)]
    if len(lists) != 1:
        raise ConfigError(
            f"{path} must hold one list of rows, and it is an object with the keys {', '.join(wrapper):.200}. "
            "Put a single row in [ ]. From pandas, write the file with orient='records'."
        )
    return lists[0]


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
    yield from numbered(dataset)
