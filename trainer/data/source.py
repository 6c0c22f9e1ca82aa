"""The prompts of one source: read, transformed, checked, and split for a hold-out."""

import hashlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from buffer.errors import ConfigError
from rollout.chat.images import COLUMNS, MARK, Album
from rollout.chat.messages import Row, media_in, row_messages
from rollout.chat.template import Chat
from rollout.errors import EpisodeError
from rollout.tasks.loading import load_object
from rollout.tasks.registry import Tasks
from rollout.tasks.task import Task
from trainer.config.sources import route_of, sources_of
from trainer.data.images import FilesOnDisk, has_images, is_for_the_model, read_beside, with_marks
from trainer.data.readers import numbered, read_rows
from trainer.data.rows import (
    PROMPT_COLUMNS,
    encoded,
    normalised,
    question_of,
    transformed,
    with_system_prompt,
)
from trainer.settings import Config, Source

log = logging.getLogger(__name__)


RowCheck = Callable[[bytes, dict[str, bytes]], None]
"""Takes a row as JSON, and the files of its images."""


class Entry(NamedTuple):
    id: str  # unique within its source
    place: str  # such as "line 7", for messages
    task: str  # the name that metrics give it
    row: bytes  # the row, as compact JSON
    images: tuple[str, ...] = ()  # the names of its images


@dataclass(frozen=True)
class SourceRows:
    origin: str  # the file or the task, for messages
    entries: list[Entry]
    source: Source = field(default_factory=Source)
    digest: str = ""  # a hash of all the source's rows, also of those that are held out
    is_split: bool = False  # whether these are one side of a hold-out
    files: Mapping[str, bytes] = field(default_factory=dict)  # of the rows' images, by name

    def files_of(self, entry: Entry) -> dict[str, bytes]:
        return {name: self.files[name] for name in entry.images}

    def check_each(self, chat: Chat, check: RowCheck) -> None:
        """Any EpisodeError of `check` is raised with the row's file and place."""
        for entry in self.entries:
            with _at(self.origin, entry.place):
                if entry.images and chat.no_images:
                    raise EpisodeError(f"It has an image. {chat.no_images}")
                check(entry.row, self.files_of(entry))

    def check(self, tasks: Tasks, chat: Chat, max_context: int) -> None:
        """Find the rows that could not be played, before any is."""

        def check(data: bytes, files: dict[str, bytes]) -> None:
            row = msgspec.json.decode(data)
            task, length = tasks.of(row), None
            if not task.opens_itself:
                _require_prompt(row, is_first=data is self.entries[0].row)
                _refuse_unused_columns(row)
                chat.check_prompt(messages := row_messages(row))
                length = chat.overflow(messages, task.tools, max_context, files)
            task.check_row(chat.album(files).opened(row))
            if length:
                raise EpisodeError(
                    f"With the chat template{' and tools' if task.tools else ''} the prompt has {length} tokens, which "
                    f"leaves no room for a reply. Shorten it, or raise generator.max_context_tokens from {max_context}"
                )

        self.check_each(chat, check)

    def questions(self) -> list[bytes]:
        """A hash for each row, which is the same for rows that ask the same."""
        asked = [question_of(msgspec.json.decode(entry.row)) for entry in self.entries]
        # If every row has the same prompt, such as "Guess my number", then the other columns tell the rows apart.
        one_prompt = len(asked) > 1 and len(set(asked)) == 1
        hashes = []
        for entry, question in zip(self.entries, asked, strict=True):
            key = question if question and not one_prompt else msgspec.json.decode(entry.row) | {"id": None}
            hashes.append(hashlib.sha256(msgspec.json.encode(key, order="sorted")).digest())
        return hashes

    def split(self, fraction: float, seed: int) -> tuple["SourceRows", "SourceRows"]:
        """The rows to train on, and those held out. Rows that ask the same stay on one side."""
        questions = self.questions()
        # The questions are shuffled by sorting them on a hash, and the first `count` are held out. The hash is of
        # the row's id and not of its text, so that rewording the prompts does not change which rows are held out.
        sort_keys: dict[bytes, bytes] = {}
        for entry, question in zip(self.entries, questions, strict=True):
            sort_keys.setdefault(question, hashlib.sha256(f"{seed} {entry.id}".encode()).digest())
        count = max(1, round(fraction * len(sort_keys)))
        if count == len(sort_keys):
            raise ConfigError(
                f"data.eval_fraction = {fraction:g} leaves nothing to train on in {self.origin}, which has "
                f"{len(sort_keys)} distinct prompts. Lower it, add rows, or use data.eval."
            )
        held = set(sorted(sort_keys, key=sort_keys.__getitem__)[:count])
        pairs = list(zip(self.entries, questions, strict=True))
        return (
            replace(
                self, entries=[entry for entry, question in pairs if question not in held], is_split=True
            ),
            replace(self, entries=[entry for entry, question in pairs if question in held], is_split=True),
        )


class SourceReader:
    """Reads a run's sources. Each transform is imported once, and each note is given once."""

    def __init__(self, config: Config, tasks: Tasks) -> None:
        self._config = config
        self._tasks = tasks
        self._transforms: dict[str, Callable[[Row], Any]] = {}
        self._told_of: set[Task] = set()
        self._files = FilesOnDisk()

    def read(self, setting: str) -> list[SourceRows]:
        return [self._read(setting, source) for source in sources_of(self._config, setting)]

    def _read(self, setting: str, source: Source) -> SourceRows:
        route, task = route_of(self._config, source), source.task or self._config.env.name
        routing = {"env_class": route} if route else {}
        origin, rows = self._open(setting, source, routing)
        transform = self._transform(source.transform) if source.transform else None
        # The rows of a data set on the Hub are a stranger's, and must not name our files.
        local = source.path if source.path and os.path.exists(os.path.expanduser(source.path)) else None
        album = Album(self._files, "", partial(read_beside, local)) if local else Album(self._files)
        entries: dict[str, Entry] = {}
        digest, classes, blank, position = hashlib.sha256(), set(), [], -1
        for position, (place, given) in enumerate(rows):
            with _at(origin, place):
                if (row := transformed(given, transform)) is None:
                    continue
                row = self._shaped(row, source, routing, album, is_first=not entries)
                if row.get("env_class"):
                    classes.add(str(row["env_class"]))
                if task and len(classes) > 1:
                    raise EpisodeError(
                        f"The rows name different tasks ({', '.join(sorted(classes))}), and "
                        f"{'the task of the source' if source.task else 'env.name'} would play them all. "
                        "Unset it, and map any task of your own in env.routes"
                    )
                prompt_id, data = _new_id(row, position, entries), encoded(row)
                # The digest leaves the route out. Adding an evaluation source with a task of its own gives the
                # training rows a route too, and that must not make a resume fail.
                digest.update(data)
                name = task or str(row.get("env_class", ""))
                marked = MARK.findall(data.decode()) if self._files else ()
                images = tuple(dict.fromkeys(image for image in marked if image in self._files))
                entries[prompt_id] = Entry(
                    prompt_id, place, name, encoded(row | routing) if route else data, images
                )
            if row.get("answer", 0) is None or row.get("answer") == "":
                blank.append(place)

        dropped = position + 1 - len(entries)
        if not entries:
            raise ConfigError(
                f"data.transform dropped all {dropped} rows of {origin}. Have it return each row that it keeps."
                if dropped
                else f"{origin} has no rows. Give at least one prompt."
            )
        if dropped:
            log.info(f"{origin}: data.transform dropped {dropped} of {position + 1} rows")
        # This is only a warning, because some tasks need no answer.
        if blank:
            log.warning(f"{origin}: {len(blank)} rows have an empty answer, the first at {blank[0]}")
        kept = list(entries.values())
        if source.name and len(classes) <= 1:
            kept = [entry._replace(task=source.name) for entry in kept]
        return SourceRows(origin, kept, source, digest.hexdigest(), files=self._files)

    def _shaped(self, row: Row, source: Source, routing: Row, album: Album, is_first: bool) -> Row:
        """The row as it is kept."""
        row = normalised(row, source.prompt_column)
        if self._shows_images(row | routing, source):
            # An image would pass for the prompt, and the model would never see the question.
            if not (self._tasks.of(row | routing).opens_itself or str(row.get("prompt") or "").strip()):
                _require_prompt(row, is_first=is_first)
                raise EpisodeError(
                    "It has an image and no prompt. To show the image alone, give the prompt <image>"
                )
            row = with_marks(row, album)
        if not source.system_prompt:
            return row
        name = source.task or self._config.env.name
        return self._add_system_prompt(
            row, source.system_prompt, self._tasks.of(row | routing), name, is_first
        )

    def _shows_images(self, row: Row, source: Source) -> bool:
        if not has_images(row):
            return False
        task = self._tasks.of(row)
        return bool(task.toolset or not task.opens_itself or is_for_the_model(row, source.path))

    def _open(self, setting: str, source: Source, routing: Row) -> tuple[str, Iterable[tuple[str, Any]]]:
        if source.path:
            columns = [source.prompt_column.strip().lower()] if source.prompt_column else PROMPT_COLUMNS
            return source.path, read_rows(setting, source.path, columns)
        task = source.task or self._config.env.name
        if not task:
            raise ConfigError(
                f"Set env.name to a task, and {setting} to a prompt file unless the task has its own."
            )
        rows = self._tasks.of(routing).own_rows()
        if rows is None:
            raise ConfigError(f"{task} has no prompts of its own. Set {setting} to a prompt file.")
        return f"{task}'s prompts", numbered(rows)

    def _transform(self, name: str) -> Callable[[Row], Any]:
        if name not in self._transforms:
            function = load_object("data.transform", name, os.getcwd())
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise ConfigError(f"data.transform = {name!r} must be a plain function of a row: def f(row).")
            self._transforms[name] = function
        return self._transforms[name]

    def _add_system_prompt(self, row: Row, text: str, task: Task, name: str | None, is_first: bool) -> Row:
        # A task that writes its own opening may put row["prompt"] into a message. It would break if we turned
        # that text into a list of messages.
        if task.opens_itself and not isinstance(row.get("prompt"), list):
            raise EpisodeError(
                f"{name or row['env_class']} writes its own opening messages, so data.system_prompt would not reach "
                'the model. Add the system message in the task, and give this source system_prompt = ""'
            )
        if isinstance(row.get("prompt"), str) and task not in self._told_of:
            self._told_of.add(task)
            _tell_of_messages(task)
        _require_prompt(row, is_first=is_first)
        return with_system_prompt(row, text)


def _tell_of_messages(task: Task) -> None:
    """Tell the user that a system prompt turns `completions` from texts into lists of messages, as in TRL."""
    if names := [
        reward.name
        for reward in task.rewards
        if "completions" in inspect.signature(reward.function).parameters
    ]:
        log.info(
            "data.system_prompt makes each prompt a list of messages. So, as in TRL, each of the `completions` that "
            f'{", ".join(names)} gets is one too, and its text is completion[-1]["content"]'
        )


def _refuse_unused_columns(row: Row) -> None:
    """Refuse the columns that other trainers show to the model, since without them it would get another prompt."""
    fixes = {
        "tools": "Give tools in rollout.Tools",
        "chat_template_kwargs": "Set generator.chat_template_kwargs",
    }
    media = media_in({name: value for name, value in row.items() if name not in COLUMNS})
    if column := media or next((name for name in fixes if row.get(name)), None):
        raise EpisodeError(
            f"The column {column!r} would not reach the model. "
            f"{fixes.get(column, 'Only text and images are supported')}. If the model does not need the column, drop "
            "or rename it in data.transform"
        )


def _require_prompt(row: Row, *, is_first: bool) -> None:
    """If even the first row has no prompt column, the file probably calls it something else."""
    if is_first and not row.keys() & PROMPT_COLUMNS:
        columns = ", ".join(str(name) for name in row if name != "env_class")
        raise EpisodeError(f"No prompt column; set data.prompt_column to one of: {columns:.200}")


def _new_id(row: Row, position: int, entries: dict[str, Entry]) -> str:
    prompt_id = str(position if row.get("id") is None else row["id"]).strip()
    if not prompt_id:
        raise EpisodeError("Its id is empty. Fill it in, or remove the column")
    if prompt_id in entries:
        raise EpisodeError(
            f"The id {prompt_id!r} is also that of {entries[prompt_id].place}. Make the ids unique"
        )
    return prompt_id


@contextmanager
def _at(origin: str, place: str) -> Iterator[None]:
    """Adds the file and the row to an error."""
    try:
        yield
    except (EpisodeError, ConfigError) as error:
        raise ConfigError(f"{origin}, {place}: {str(error).rstrip('.')}.") from None
