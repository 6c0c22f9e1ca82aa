"""Chooses and shortens the episodes that the report embeds, so that its size does not grow with the run."""

import base64
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from buffer.errors import SaltstreamError
from buffer.messages import Episode
from buffer.text import printable
from trainer.episode_view import Turn, turns_of
from trainer.run_folder.episode_files import kept_steps, read_episodes

T = TypeVar("T")

TRAINING_STEPS, EVALUATIONS = 16, 6
STEP_EPISODES, STEP_BYTES = 64, 250_000
EPISODE_MESSAGES, EPISODE_CHARACTERS, EPISODE_IMAGES = 60, 20_000, 12


@dataclass(frozen=True)
class Shown:
    episode: Episode  # its texts are removed, and are in `turns`
    turns: list[Turn]
    shortened: bool
    images: dict[str, bytes]  # the previews that `turns` name


@dataclass(frozen=True)
class Step:
    number: int
    evaluation: bool
    command: str  # the command that prints all of its episodes
    tasks: Counter[str]  # how many episodes each task has, whether or not they are shown
    shown: list[Shown]  # worst first


class Browser:
    def __init__(self, run_dir: Path) -> None:
        self.command = f"python -m trainer.episodes {_quoted(str(run_dir))}"
        self.kept = {evaluation: kept_steps(run_dir, evaluation=evaluation) for evaluation in (False, True)}
        self.steps: list[Step] = []
        self.unreadable: list[str] = []
        for evaluation, most in ((False, TRAINING_STEPS), (True, EVALUATIONS)):
            for number in reversed(spread(self.kept[evaluation], most)):
                try:
                    episodes = read_episodes(run_dir, number, evaluation=evaluation)
                except SaltstreamError:
                    # The file is damaged, or a live run has just deleted it to make room.
                    self.unreadable.append(f"{'evaluation' if evaluation else 'training'} step {number}")
                    continue
                command = f"{self.command}{' --eval' if evaluation else ''} --step {number}"
                tasks = Counter(episode.task for episode in episodes)
                self.steps.append(Step(number, evaluation, command, tasks, _choose(episodes)))
        # The page holds each image once, however many episodes show it.
        shown = (one for step in self.steps for one in step.shown)
        self.images = {
            name: base64.b64encode(file).decode() for one in shown for name, file in one.images.items()
        }
        names = sorted({task for step in self.steps for task in step.tasks})
        self.task_flags = {name: f"--task={_quoted(name)}" for name in names}


def spread(items: Sequence[T], most: int) -> list[T]:
    """The first, the last, and others at even distances between them."""
    places = {round(n * (len(items) - 1) / (most - 1)) for n in range(most) if items}
    return [items[place] for place in sorted(places)]


def _quoted(word: str) -> str:
    """Quote a word for a shell. A page can show a control character only as an escape, which needs $'...'."""
    if printable(word) == word:
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _choose(episodes: list[Episode]) -> list[Shown]:
    """Each task's worst and best, then each one's second worst and second best, and so on while they fit."""
    ranked = sorted(episodes, key=lambda episode: episode.rank)
    by_task = defaultdict(list)
    for rank, episode in enumerate(ranked):
        by_task[episode.task].append(rank)
    # Episodes are sorted by how far they are from either end of their task's ranking, and then of the whole step's.
    order = sorted(
        (min(place, len(ranks) - 1 - place), min(rank, len(ranked) - 1 - rank), rank)
        for ranks in by_task.values()
        for place, rank in enumerate(ranks)
    )
    chosen, size = {}, 0
    images: dict[str, bytes] = {}
    for *_, rank in order[:STEP_EPISODES]:
        chosen[rank] = _shown(ranked[rank])
        size += len(msgspec.json.encode(replace(chosen[rank], images={})))
        images |= chosen[rank].images
        if size + sum(map(len, images.values())) > STEP_BYTES:
            break
    return [chosen[rank] for rank in sorted(chosen)]


def _shown(episode: Episode) -> Shown:
    whole = turns_of(episode)
    turns, half = whole, EPISODE_MESSAGES // 2
    if (extra := len(turns) - EPISODE_MESSAGES) > 0:
        turns = [*turns[:half], Turn("", f"[messages left out: {extra:,}]"), *turns[-half:]]
    # Lower the limit for one message until all fit. Short messages stay whole, and long ones share what is left.
    most = EPISODE_CHARACTERS
    while sum(min(len(turn.text), most) for turn in turns) > EPISODE_CHARACTERS:
        most = most * 9 // 10
    turns = [replace(turn, text=_cut(turn.text, most)) for turn in turns]
    names = list(dict.fromkeys(name for turn in turns for name in turn.images))
    images = {name: episode.images[name] for name in names[:EPISODE_IMAGES]}
    bare = msgspec.structs.replace(episode, messages=[], row={}, notes={}, remarks=[], images={})
    return Shown(bare, turns, turns != whole or len(names) > len(images), images)


def _cut(text: str, most: int) -> str:
    """Cut a long text in the middle, since a long reply ends with its answer."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[characters left out: {len(text) - 2 * half:,}]\n{text[-half:]}"
