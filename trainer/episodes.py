"""Prints a run's episodes as conversations. The run may be going on, stopped or finished.

Without --step it shows the newest step, except that --worst and --jsonl go through every step that is kept.
"""

import argparse
import heapq
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from buffer.cli import command_parser, printable, run_command
from buffer.episodes import Episode
from buffer.errors import ConfigError, SaltstreamError
from trainer.run_folder.episodes import NotKept, kept_steps, read_episodes
from trainer.run_folder.identity import existing_run

log = logging.getLogger(__name__)


def as_text(episode: Episode) -> str:
    """Each line of a message follows a `|`, so that its text cannot be mistaken for ours."""
    task = f", task {episode.task}" if episode.task else ""
    no_score = "No score" if episode.error else "No score, since the task gave None"
    reward = no_score if episode.reward is None else f"Reward {episode.reward:g}"
    lines = [
        f"== Step {episode.step}, prompt {episode.prompt_id}, sample {episode.sample}{task}",
        f"{reward}{_named(' (', episode.rewards, ')')}. Finish: {episode.finish}"
        + _named(". Metrics: ", episode.metrics),
    ]
    replies = [index for index, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    # The prompt may hold example replies, which come first and have no reward.
    rewards = dict(zip(reversed(replies), reversed(episode.turn_rewards), strict=False))
    for index, message in enumerate(episode.messages):
        for label, text in _parts(message):
            for number, line in enumerate(text.split("\n")):
                lines.append(f"{'' if number else label:>11} | {line}")
        if len(episode.turn_rewards) > 1 and index in rewards:
            lines.append(f"{'':>11} = reward {rewards[index]:g}")
    lines += [f"{'' if n else 'error':>11} | {line}" for n, line in enumerate(episode.error.splitlines())]
    return "".join(printable(line).replace("\n", "\\n") + "\n" for line in lines)


def _named(before: str, values: dict[str, float], after: str = "") -> str:
    listed = ", ".join(f"{name} {value:g}" for name, value in values.items())
    return listed and before + listed + after


def _parts(message: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A label and a text for the message's reasoning, its content and each of its tool calls."""
    if reasoning := message.get("reasoning_content"):
        yield "reasoning", _plain(reasoning)
    name = f"[{message['name']}] " if message.get("name") else ""
    yield str(message.get("role")), name + _plain(message.get("content") or "")
    for call in message.get("tool_calls") or []:
        yield "tool call", _plain(call)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
        """A damaged file costs a warning, and does not hide the others."""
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
        steps = reader.all_steps(newest_first=bool(arguments.worst))  # of equal rewards, show the newest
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
        f"{run_dir} keeps no episodes. Either it has not finished a step, or its run.episodes_mb is 0 or too small, "
        "or it is from a release that kept none. Its samples.jsonl has one trajectory of each step."
    )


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
            # json.dumps escapes all but ASCII, and so also what a terminal would obey.
            text = json.dumps(msgspec.to_builtins(episode)) if arguments.jsonl else as_text(episode)
            encoding = sys.stdout.encoding
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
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
