"""Prints a run's episodes as conversations. The run may be going on, stopped or finished.

Without --step it shows the newest step, except that --worst and --jsonl go through every step that is kept.
"""

import argparse
import heapq
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Episode
from rollout.cli import command_parser, run_command
from trainer.episode_view import print_episode
from trainer.run_folder.episode_files import NotKept, kept_steps, read_episodes
from trainer.run_folder.identity import existing_run

log = logging.getLogger(__name__)


@dataclass
class _Reader:
    """Reads one task's episodes, or all, a step at a time."""

    run_dir: Path
    evaluation: bool
    task: str | None
    tasks_seen: set[str] = field(default_factory=set)
    failed: bool = False

    def step(self, step: int) -> list[Episode]:
        episodes = read_episodes(self.run_dir, step, evaluation=self.evaluation)
        self.tasks_seen.update(episode.task for episode in episodes)
        return [episode for episode in episodes if self.task in (None, episode.task)]

    def all_steps(self, *, newest_first: bool) -> Iterator[list[Episode]]:
        """Each kept step's episodes. A damaged file is skipped with a warning."""
        for step in sorted(kept_steps(self.run_dir, evaluation=self.evaluation), reverse=newest_first):
            try:
                yield self.step(step)
            except NotKept:
                log.warning(f"The run dropped step {step} before it was read")
            except SaltstreamError as error:
                log.warning(str(error))
                self.failed = True


def _choose(reader: _Reader, arguments: argparse.Namespace) -> Iterable[Episode]:
    steps: Iterable[list[Episode]]
    if arguments.step is not None:
        steps = [reader.step(arguments.step)]
    elif arguments.worst or arguments.jsonl:
        # Among equal rewards, --worst shows the newest episodes.
        steps = reader.all_steps(newest_first=bool(arguments.worst))
    else:
        return next(filter(None, reader.all_steps(newest_first=True)), [])
    episodes = (episode for step in steps for episode in step)
    if arguments.worst:
        return heapq.nsmallest(arguments.worst, episodes, key=lambda episode: episode.rank)
    return episodes


def _check_has_episodes(run_dir: Path, evaluation: bool) -> None:
    if kept_steps(run_dir, evaluation=evaluation):
        return
    if kept_steps(run_dir, evaluation=not evaluation):
        raise ConfigError(
            f"{run_dir} keeps no evaluation. Leave out --eval, or give the run a data.eval."
            if evaluation
            else f"{run_dir} keeps only episodes of evaluations so far. Add --eval."
        )
    raise ConfigError(
        f"{run_dir} keeps no episodes. It is supervised, has not finished a step, has a run.episodes_mb of 0 or too "
        "little, or is from a release that kept none. Its samples.jsonl has one trajectory of each step."
    )


def _print(episode: Episode, *, as_json: bool) -> None:
    if as_json:
        # json.dumps escapes all but printable ASCII, so the line holds nothing that a terminal would obey.
        print(json.dumps(msgspec.to_builtins(episode)), flush=True)
    else:
        print_episode(episode)


def main() -> int:
    parser = command_parser("trainer.episodes", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--step", metavar="N", type=int, help="only this step")
    parser.add_argument("--worst", metavar="K", type=int, help="only the K lowest rewards, lowest first")
    parser.add_argument("--task", metavar="T", help="only this source or route")
    parser.add_argument("--eval", action="store_true", help="read evaluations, and not training steps")
    parser.add_argument("--jsonl", action="store_true", help="print a line of JSON for each episode")
    arguments = parser.parse_args()
    if arguments.worst is not None and arguments.worst < 1:
        parser.error("--worst must be 1 or more")
    existing_run(arguments.run_dir)

    reader, shown = _Reader(arguments.run_dir, arguments.eval, arguments.task), 0
    try:
        for episode in _choose(reader, arguments):
            _print(episode, as_json=arguments.jsonl)
            shown += 1
    except NotKept:
        _check_has_episodes(arguments.run_dir, arguments.eval)
        raise
    if not shown:
        _check_has_episodes(arguments.run_dir, arguments.eval)
        if reader.tasks_seen:
            tasks = ", ".join(map(repr, sorted(reader.tasks_seen)))
            raise ConfigError(
                f"No episode there has the task {arguments.task!r}. Set --task to one of: {tasks}."
            )
    return int(reader.failed)


if __name__ == "__main__":
    run_command(main)
