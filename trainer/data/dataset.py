"""A run's training and evaluation sets, each made of one or more sources."""

import hashlib
import logging
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec

from buffer.messages import Prompt
from rollout.chat.template import Chat
from rollout.envs.registry import Tasks
from trainer.config.sources import EVAL, TRAIN, weights_of
from trainer.data.order import mixed, shuffled
from trainer.data.source import Entry, SourceReader, SourceRows
from trainer.settings import Config

log = logging.getLogger(__name__)

SHAPES_TRIED = 4


class Specimen(NamedTuple):
    """A row for `--check` to play."""

    prompt: Prompt
    task: str
    place: str


class Dataset:
    """Without `weights`, each source's is its size, so an epoch has every row once."""

    def __init__(self, sources: list[SourceRows], seed: int = 0, weights: list[int] | None = None) -> None:
        self._sources = sources
        self._seed = seed
        self._weights = weights or [len(rows.entries) for rows in sources]
        self._rows = [(rows, entry) for rows in sources for entry in rows.entries]
        self._shuffled = lru_cache(4 * len(sources))(shuffled)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def fingerprint(self) -> str:
        """Changes with anything in `data` that changes a ticket's row or task, so that a resume can be refused."""
        parts = [
            (rows.digest, len(rows.entries), rows.source.task, rows.source.args) for rows in self._sources
        ]
        first = self._sources[0]
        if len(parts) == 1 and not (first.is_split or first.source.task):
            return first.digest  # as every release has stored it
        names = [rows.source.name for rows in self._sources]
        mixing = (names, self._weights) if len(parts) > 1 else None
        return hashlib.sha256(msgspec.json.encode((parts, mixing), order="sorted")).hexdigest()

    def prompt_at(self, ticket: int) -> Prompt:
        return self._prompt(ticket, *self._locate(ticket))

    def evaluation_prompt(self, index: int) -> Prompt:
        return self.prompt_at(-1 - index)

    def task_of(self, ticket: int) -> str:
        """The name that metrics and episodes give to the task of a training or evaluation ticket."""
        return self._locate(ticket)[1].task

    def check(self, tasks: Tasks, chat: Chat, max_context: int) -> None:
        """Find the rows that could not be played, before any is."""
        for rows in self._sources:
            rows.check(tasks, chat, max_context)

    def shares(self) -> list[tuple[str, int, float]]:
        """Each source's name, its number of rows, and its share of the tickets."""
        return [
            (rows.source.name or rows.origin, len(rows.entries), weight / sum(self._weights))
            for rows, weight in zip(self._sources, self._weights, strict=True)
        ]

    def specimens(self) -> Iterator[Specimen]:
        """For each task of each source, the first row with each set of columns, or those with the fewest."""
        for rows in self._sources:
            shapes: dict[str, dict[frozenset[str], Entry]] = {}
            for entry in rows.entries:
                row = msgspec.json.decode(entry.row)
                columns = frozenset(name for name, value in row.items() if value is not None)
                shapes.setdefault(entry.task, {}).setdefault(columns, entry)
            for task, entries in shapes.items():
                for columns in sorted(entries, key=len)[:SHAPES_TRIED]:
                    entry = entries[columns]
                    yield Specimen(self._prompt(0, rows, entry, 0), task, f"{rows.origin}, {entry.place}")

    def _locate(self, ticket: int) -> tuple[SourceRows, Entry, int]:
        """A ticket's source, row and epoch. Evaluation's tickets count down from -1."""
        if ticket < 0:
            return *self._rows[-1 - ticket], 0
        source, earlier = mixed(ticket, self._weights, self._seed)
        rows = self._sources[source]
        epoch, place = divmod(earlier, len(rows.entries))
        return rows, rows.entries[self._shuffled(len(rows.entries), self._seed, source, epoch)[place]], epoch

    def _prompt(self, ticket: int, rows: SourceRows, entry: Entry, epoch: int) -> Prompt:
        prompt_id = f"{rows.source.name}/{entry.id}" if len(self._sources) > 1 else entry.id
        return Prompt(ticket, prompt_id, epoch, entry.row.decode(), entry.task)


def load_datasets(config: Config, tasks: Tasks) -> tuple[Dataset, Dataset | None]:
    """The training set, and the evaluation set if there is one. `tasks` are those of `routed_env(config)`."""
    reader = SourceReader(config, tasks)
    training = reader.read(TRAIN)
    if config.data.eval_fraction:
        halves = [rows.split(config.data.eval_fraction, config.run.seed) for rows in training]
        training, evaluation = [kept for kept, _ in halves], [held for _, held in halves]
    else:
        evaluation = reader.read(EVAL)
    if evaluation:
        _warn_of_overlap(training, evaluation)
    return Dataset(training, config.run.seed, weights_of(config)), Dataset(evaluation) if evaluation else None


def load_evaluation(config: Config, tasks: Tasks) -> Dataset | None:
    """The evaluation set alone. The training data is read only if that is held out from it."""
    if config.data.eval_fraction:
        return load_datasets(config, tasks)[1]
    evaluation = SourceReader(config, tasks).read(EVAL)
    return Dataset(evaluation) if evaluation else None


def _warn_of_overlap(training: list[SourceRows], evaluation: list[SourceRows]) -> None:
    trained = {question for rows in training for question in rows.questions()}
    seen = [
        f"{rows.origin}, {entry.place}"
        for rows in evaluation
        for entry, question in zip(rows.entries, rows.questions(), strict=True)
        if question in trained
    ]
    if seen:
        log.warning(
            f"{len(seen)} of {sum(len(rows.entries) for rows in evaluation)} evaluation rows are also training rows, "
            f"so evaluation will overstate what the model has learnt. The first is {seen[0]}. Remove them from "
            "one side."
        )
