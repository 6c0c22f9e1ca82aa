"""A run's prompts, and the order in which they are issued."""

import hashlib
import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from buffer.errors import ConfigError
from buffer.messages import Prompt
from rollout.chat.messages import MAX_TEXT, row_messages
from rollout.chat.template import Chat
from rollout.envs.registry import Tasks
from rollout.errors import EpisodeError
from trainer.data.readers import read_rows
from trainer.data.rows import PROMPT_COLUMNS, normalised
from trainer.settings import Config

log = logging.getLogger(__name__)


class Dataset:
    """Rows are held as compact JSON. `source` and each row's place in it are for error messages."""

    def __init__(self, source: str, rows: Iterable[tuple[str, Any]], config: Config) -> None:
        self._source = source
        self._seed = config.run.seed
        self._task = config.env.name
        self._rows: list[bytes] = []
        self._places: dict[str, str] = {}  # by prompt id
        digest, named, blank = hashlib.sha256(), set(), []
        for place, given in rows:
            try:
                row = normalised(given, config.data.prompt_column)
                self._add(place, row)
            except EpisodeError as error:
                raise self._error(place, str(error)) from None
            digest.update(self._rows[-1])
            if row.get("answer", 0) in (None, ""):
                blank.append(place)
            if config.env.name and row.get("env_class"):
                named.add(str(row["env_class"]))
                if len(named) > 1:
                    raise self._error(
                        place,
                        f"The rows name different tasks ({', '.join(sorted(named))}), and env.name would play "
                        "them all. Unset it, and map any task of your own in env.routes",
                    )
        if not self._rows:
            raise ConfigError(f"{source} has no rows. Give at least one prompt.")
        if blank:  # only a warning, since some tasks need no answer
            log.warning(f"{source}: {len(blank)} rows have an empty answer, the first at {blank[0]}")
        self._ids = list(self._places)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def prompt_at(self, ticket: int) -> Prompt:
        epoch, place = divmod(ticket, len(self))
        index = _order(self._seed, epoch, len(self))[place]
        return Prompt(ticket, self._ids[index], epoch, self._rows[index].decode())

    def evaluation_prompt(self, index: int) -> Prompt:
        return Prompt(-1 - index, self._ids[index], 0, self._rows[index].decode())

    def task_of(self, ticket: int) -> str:
        """The name that metrics and episodes give to the task of a training or evaluation ticket."""
        prompt = self.evaluation_prompt(-1 - ticket) if ticket < 0 else self.prompt_at(ticket)
        return str(self._task or msgspec.json.decode(prompt.row).get("env_class", ""))

    def check(self, tasks: Tasks, chat: Chat, max_context: int) -> None:
        """Find the rows that could not be played, before any is."""
        for place, encoded in zip(self._places.values(), self._rows, strict=True):
            row = msgspec.json.decode(encoded)
            try:
                task = tasks.of(row)
                length = None
                if not task.opens_itself:
                    length = chat.overflow(row_messages(row), task.tools, max_context)
                task.check_row(row)
            except (EpisodeError, ConfigError) as error:
                raise self._error(place, str(error)) from None
            if length:
                raise self._error(
                    place,
                    f"With the chat template{' and tools' if task.tools else ''} the prompt has {length} tokens, "
                    f"which leaves no room for a reply. Shorten it, or raise "
                    f"generator.max_context_tokens from {max_context}",
                )

    def _add(self, place: str, row: dict[str, Any]) -> None:
        prompt_id = str(len(self._rows) if row.get("id") is None else row["id"]).strip()
        if not prompt_id:
            raise EpisodeError("Its id is empty. Fill it in, or remove the column")
        if prompt_id in self._places:
            raise EpisodeError(
                f"The id {prompt_id!r} is also that of {self._places[prompt_id]}. Make the ids unique"
            )
        try:
            encoded = msgspec.json.encode(row)
        except (TypeError, UnicodeError) as error:
            raise EpisodeError(f"The row is not plain JSON data ({error})") from None
        if len(encoded) > MAX_TEXT:
            raise EpisodeError(
                f"The row has {len(encoded)} bytes, and the limit is {MAX_TEXT}. Keep large data in files"
            )
        self._rows.append(encoded)
        self._places[prompt_id] = place

    def _error(self, place: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}, {place}: {problem.rstrip('.')}.")


@lru_cache(4)
def _order(seed: int, epoch: int, size: int) -> NDArray[Any]:
    # RandomState's stream is frozen across NumPy releases, so a resume sees the same order.
    return np.random.RandomState([seed, epoch]).permutation(size)


def read_dataset(config: Config, setting: str, source: str) -> Dataset:
    chosen = config.data.prompt_column
    prompt_columns = [chosen.strip().lower()] if chosen else PROMPT_COLUMNS
    return Dataset(source, read_rows(setting, source, prompt_columns), config)


def load_dataset(config: Config, tasks: Tasks) -> Dataset:
    if config.data.train:
        return read_dataset(config, "data.train", config.data.train)
    if tasks.only is None:
        raise ConfigError(
            "Set env.name to a task, and data.train to a prompt file unless the task has its own."
        )
    rows = tasks.only.own_rows()
    if rows is None:
        raise ConfigError(f"{config.env.name} has no prompts of its own. Set data.train to a prompt file.")
    numbered = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    return Dataset(f"{config.env.name}'s prompts", numbered, config)


def load_evaluation(config: Config, tasks: Tasks) -> Dataset | None:
    """The evaluation set alone."""
    return read_dataset(config, "data.eval", config.data.eval) if config.data.eval else None


def load_datasets(config: Config, tasks: Tasks) -> tuple[Dataset, Dataset | None]:
    """The training set, and the evaluation set if there is one."""
    return load_dataset(config, tasks), load_evaluation(config, tasks)
