"""Brings rows of every schema to one form: the prompt in `prompt`, and the expected result in `answer`."""

from rollout.chat.messages import Row
from rollout.envs.adapters.rewards import ground_truth
from rollout.errors import EpisodeError

PROMPT_COLUMNS = ("prompt", "messages", "question")


def normalised(row: object, prompt_column: str | None) -> Row:
    """Every column is kept, and gets an alias in lower case without spaces: ` Answer` is also `answer`."""
    if not isinstance(row, dict):
        raise EpisodeError('A row must be an object, such as {"prompt": "..."}')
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
