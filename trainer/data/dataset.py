"""A run's training and evaluation sets, each made of one or more sources."""

import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import msgspec

from buffer.errors import ConfigError
from buffer.messages import Prompt
from rollout.chat.template import Chat
from rollout.tasks.registry import Tasks
from trainer.config.sources import EVAL, TRAIN, weights_of
from trainer.data.conversations import ConversationReader
from trainer.data.order import mixed, shuffled
from trainer.data.source import Entry, RowCheck, SourceReader, SourceRows
from trainer.run_folder.identity import Split
from trainer.settings import Config

log = logging.getLogger(__name__)

# `--check` plays up to this many rows of each task, each with another set of columns.
SHAPES_TRIED = 4


class Specimen(NamedTuple):
    """A row for `--check` to play."""

    prompt: Prompt
    task: str
    place: str


class Dataset:
    """Gives each ticket its prompt. Without `weights`, a source's weight is its size, so an epoch has each row once."""

    def __init__(self, sources: list[SourceRows], seed: int = 0, weights: list[int] | None = None) -> None:
        self._sources = sources
        self._seed = seed
        self._weights = weights or [len(rows.entries) for rows in sources]
        self._rows = [(rows, entry) for rows in sources for entry in rows.entries]
        self._shuffled = lru_cache(4 * len(sources))(shuffled)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def has_images(self) -> bool:
        return any(entry.images for _, entry in self._rows)

    @property
    def fingerprint(self) -> str:
        """A hash of everything that decides a ticket's row or task. A resume is refused if it has changed."""
        parts = [
            (rows.digest, len(rows.entries), rows.source.task, rows.source.args) for rows in self._sources
        ]
        first = self._sources[0]
        # Runs of the first release stored this simpler fingerprint, and must still resume.
        if len(parts) == 1 and not (first.is_split or first.source.task):
            return first.digest
        names = [rows.source.name for rows in self._sources]
        mixing = (names, self._weights) if len(parts) > 1 else None
        return hashlib.sha256(msgspec.json.encode((parts, mixing), order="sorted")).hexdigest()

    def prompt_at(self, ticket: int) -> Prompt:
        return self._prompt(ticket, *self._locate(ticket))

    def evaluation_prompt(self, index: int) -> Prompt:
        return self.prompt_at(-1 - index)

    def check(self, tasks: Tasks, chat: Chat, max_context: int) -> None:
        """Find the rows that could not be played, before any is."""
        for rows in self._sources:
            rows.check(tasks, chat, max_context)

    def check_each(self, chat: Chat, check: RowCheck) -> None:
        for rows in self._sources:
            rows.check_each(chat, check)

    def shares(self) -> list[tuple[str, int, float]]:
        """Each source's name, its number of rows, and its share of the tickets."""
        return [
            (rows.source.name or rows.origin, len(rows.entries), weight / sum(self._weights))
            for rows, weight in zip(self._sources, self._weights, strict=True)
        ]

    def specimens(self) -> Iterator[Specimen]:
        """For each task of each source, the first row that has each set of columns. The smallest sets come first."""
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
        return Prompt(ticket, prompt_id, epoch, entry.row.decode(), entry.task, rows.files_of(entry))


class Data:
    """A config's sources, each read when it is first needed. `tasks` are those of `routed_env(config)`.

    No prompt is both trained on and evaluated, unless data.train and data.eval name the same source. If a prompt is
    on both sides, a new run leaves it out of training. A run that has already trained leaves it out of evaluation.
    """

    def __init__(self, config: Config, tasks: Tasks) -> None:
        self._config = config
        self._reader = (ConversationReader if config.is_supervised else SourceReader)(config, tasks)
        self._halves = cache(self._split)

    def new_split(self, seed: int = 0) -> Split:
        split = Split(self._config.data.eval_fraction, seed)
        training, evaluation = self._kept(split), self._evaluation(seed)
        asked = {q for rows in evaluation if not self._is_named_for_both(rows) for q in rows.questions()}
        left_out = {}
        for index, rows in enumerate(training if asked else []):
            shared = _asking(rows, asked)
            if len(shared) == len(rows.entries):
                raise ConfigError(
                    f"Every prompt of {rows.origin} is also an evaluation prompt, which leaves nothing to train on. "
                    "Evaluate on other prompts. To evaluate on the training rows, name the same source in "
                    "data.train and data.eval."
                )
            if shared:
                left_out[index] = [entry.id for entry in shared]
                log.info(
                    f"{len(shared)} of the {len(rows.entries)} rows of {rows.origin} are left out of training, since "
                    f"they are also evaluation rows. The first is {shared[0].place}"
                )
        return Split(split.fraction, seed, left_out)

    def training(self, split: Split) -> Dataset:
        return Dataset(self._kept(split), self._config.run.seed, weights_of(self._config))

    def evaluation(self, seed: int = 0, trained: Split | None = None) -> Dataset | None:
        """The evaluation set, without the prompts that a run with the split `trained` trains on."""
        sources = self._evaluation(seed)
        asked = (
            {q for rows in self._kept(trained) for q in rows.questions()} if trained and sources else set()
        )
        kept = []
        for rows in sources:
            if asked and not self._is_named_for_both(rows) and (shared := _asking(rows, asked)):
                log.warning(
                    f"{len(shared)} of the {len(rows.entries)} evaluation rows of {rows.origin} are left out of "
                    f"evaluation, since the run has trained on their prompts. The first is {shared[0].place}"
                )
                rows = _without(rows, [entry.id for entry in shared])
            kept.append(rows)
        return Dataset(kept) if any(rows.entries for rows in kept) else None

    def are_rows_of(self, split: Split, fingerprint: str) -> bool:
        """Whether `split` makes these sources the training set that has `fingerprint`."""
        try:
            return self.training(split).fingerprint == fingerprint
        except ConfigError:
            # The sources cannot be read, or cannot be split in that way.
            return False

    @cached_property
    def _sources(self) -> list[SourceRows]:
        return self._reader.read(TRAIN)

    @cached_property
    def _evaluation_sources(self) -> list[SourceRows]:
        return self._reader.read(EVAL)

    def _split(self, fraction: float, seed: int) -> list[tuple[SourceRows, SourceRows]]:
        return [rows.split(fraction, seed) for rows in self._sources]

    def _kept(self, split: Split) -> list[SourceRows]:
        sources = (
            [kept for kept, _ in self._halves(split.fraction, split.seed)]
            if split.fraction
            else self._sources
        )
        return [_without(rows, split.left_out.get(index, [])) for index, rows in enumerate(sources)]

    def _evaluation(self, seed: int) -> list[SourceRows]:
        fraction = self._config.data.eval_fraction
        return [held for _, held in self._halves(fraction, seed)] if fraction else self._evaluation_sources

    def _is_named_for_both(self, evaluation: SourceRows) -> bool:
        """Whether data.train has this source too. Equal paths are not enough, since a Hub name has two splits."""
        return any(
            os.path.realpath(rows.source.path or "") == os.path.realpath(evaluation.source.path or "")
            and rows.questions() == evaluation.questions()
            for rows in self._sources
        )


def _asking(rows: SourceRows, questions: set[bytes]) -> list[Entry]:
    return [
        entry for entry, question in zip(rows.entries, rows.questions(), strict=True) if question in questions
    ]


def _without(rows: SourceRows, ids: list[str]) -> SourceRows:
    unwanted = set(ids)
    return (
        replace(rows, entries=[entry for entry in rows.entries if entry.id not in unwanted]) if ids else rows
    )
