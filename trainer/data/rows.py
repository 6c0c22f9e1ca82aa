"""What happens to one row: the user's transform, one form for every schema, and the system prompt."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import msgspec

from rollout.chat.messages import Row, row_messages
from rollout.errors import EpisodeError
from rollout.limits import MAX_TEXT, check_size
from rollout.tasks.reward_forms import ground_truth
from rollout.tasks.tracebacks import format_error

PROMPT_COLUMNS = ("prompt", "messages", "question")


def transformed(row: object, transform: Callable[[Row], Any] | None) -> Row | None:
    """None if the transform drops the row."""
    if not isinstance(row, dict):
        raise EpisodeError('A row must be an object, such as {"prompt": "..."}')
    try:
        result = transform(row) if transform else row
    except Exception as error:
        raise EpisodeError(f"data.transform failed on this row. {format_error(error)}") from None
    if result is not None and not isinstance(result, dict):
        raise EpisodeError(
            f"data.transform must return a row (a dict), or None to drop it, not {result!r:.80}"
        )
    return result


def normalised(row: Row, prompt_column: str | None) -> Row:
    """The row with its prompt in `prompt`, and its expected result in `answer`.

    Every column is kept, and gets an alias in lower case without spaces: ` Answer` is also `answer`.
    """
    row = dict(row)
    for name in list(row):
        plain = str(name).strip().lower()
        if row.setdefault(plain, row[name]) is not row[name] and plain in (*PROMPT_COLUMNS, "id", "answer"):
            raise EpisodeError(f"The columns {name!r} and {plain!r} differ only in spelling. Rename one")

    if prompt_column:
        found = [name for name in (prompt_column, prompt_column.strip().lower()) if row.get(name) is not None]
        if not found:
            raise EpisodeError(
                f"It has no {prompt_column!r}. Set data.prompt_column to one of: {', '.join(map(str, row))}"
            )
    else:
        found = [name for name in PROMPT_COLUMNS if row.get(name) is not None]
        if found == ["messages", "question"]:
            raise EpisodeError("Both messages and question could be the prompt. Set data.prompt_column")
    if found:
        row["prompt"] = row[found[0]]
    if row.get("answer") in (None, "") and ground_truth(row) is not None:
        row["answer"] = ground_truth(row)
    return row


def with_system_prompt(row: Row, text: str) -> Row:
    """The prompt becomes a list of messages. A system message that it already has is kept, after `text`."""
    first, *rest = row_messages(row)
    if first["role"] == "system":
        joined = "\n\n".join(filter(None, (text, first["content"])))
        return row | {"prompt": [first | {"content": joined}, *rest]}
    return row | {"prompt": [{"role": "system", "content": text}, first, *rest]}


def question_of(row: Row) -> tuple[str, ...]:
    """What the row asks, apart from system messages and spacing. Empty if it has no prompt that can be read."""
    with suppress(EpisodeError):
        return tuple(" ".join(m["content"].split()) for m in row_messages(row) if m["role"] != "system")
    return ()


def encoded(row: Row) -> bytes:
    check_size(row, "The row")
    try:
        data = _ENCODER.encode(row)
    except (TypeError, UnicodeError, RecursionError):
        for name, value in row.items():
            try:
                _ENCODER.encode({name: value})
            except (TypeError, UnicodeError, RecursionError) as error:
                raise EpisodeError(
                    f"The column {name!r} is not plain JSON data ({error}). Convert or remove it in data.transform"
                ) from None
        raise
    if len(data) > MAX_TEXT:
        raise EpisodeError(
            f"The row has {len(data)} bytes, and the limit is {MAX_TEXT}. Keep large data in files"
        )
    return data


def _plain(value: Any) -> Any:
    """The Python value of one of pandas' or NumPy's, which Hub datasets and transforms give."""
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
