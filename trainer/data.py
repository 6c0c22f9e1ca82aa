"""A run's prompts, and the order in which they are issued."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from buffer.errors import ConfigError
from buffer.messages import Prompt
from rollout.chat import Chat
from rollout.environment import Task, row_messages
from rollout.errors import EpisodeError
from trainer.settings import Config
from trainer.text import read_text


class Dataset:
    """Rows are held as compact JSON. `source` and each row's place in it are for error messages."""

    def __init__(self, source: str, rows: Iterable[tuple[str, Any]], seed: int) -> None:
        self._source = source
        self._seed = seed
        self._rows: list[bytes] = []
        self._places: dict[str, str] = {}  # by prompt id
        digest = hashlib.sha256()
        for place, row in rows:
            if not isinstance(row, dict):
                raise self._error(place, 'A row must be an object, such as {"prompt": "..."}')
            prompt_id = str(len(self._rows) if row.get("id") is None else row["id"])
            if prompt_id in self._places:
                raise self._error(place, f"The id {prompt_id!r} is also that of {self._places[prompt_id]}")
            try:
                self._rows.append(msgspec.json.encode(row))
            except (TypeError, UnicodeError) as error:
                raise self._error(place, f"The row is not plain JSON data ({error})") from None
            self._places[prompt_id] = place
            digest.update(self._rows[-1])
        if not self._rows:
            raise ConfigError(f"{source} has no rows. Give at least one prompt.")
        self._ids = list(self._places)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def prompt_at(self, ticket: int) -> Prompt:
        epoch, place = divmod(ticket, len(self))
        index = _order(self._seed, epoch, len(self))[place]
        return Prompt(ticket, self._ids[index], epoch, self._rows[index].decode())

    def check(self, task: Task, chat: Chat, max_context: int) -> None:
        """Find the rows that could not be played, before any is."""
        for place, encoded in zip(self._places.values(), self._rows, strict=True):
            row = msgspec.json.decode(encoded)
            try:
                length = 0 if task.opens_itself else len(chat.opening(row_messages(row)))
                task.check_row(row)
            except EpisodeError as error:
                raise self._error(place, str(error)) from None
            if length >= max_context:
                raise self._error(
                    place,
                    f"With the chat template the prompt has {length} tokens, which leaves no room for a reply. "
                    f"Shorten it, or raise generator.max_context_tokens from {max_context}",
                )

    def _error(self, place: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}, {place}: {problem}.")


@lru_cache(4)
def _order(seed: int, epoch: int, size: int) -> NDArray[Any]:
    # RandomState's stream is frozen across NumPy releases, so a resume sees the same order.
    return np.random.RandomState([seed, epoch]).permutation(size)


def load_dataset(config: Config, task: Task) -> Dataset:
    if config.data.train:
        path = Path(config.data.train).expanduser()
        return Dataset(str(path), _json_lines(path), config.run.seed)
    rows = task.own_rows()
    if rows is None:
        raise ConfigError(f"{config.env.name} has no prompts of its own. Set data.train to a prompt file.")
    places = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    return Dataset(f"{config.env.name}'s prompts", places, config.run.seed)


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(path, "data.train:").split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large")
            raise ConfigError(
                f"{path}, line {number}: not JSON ({reason}). Write one object a line."
            ) from None
