"""How an episode is shown to people, by `trainer.episodes`, by the status command and by the report.

An episode is shown as its messages. One trajectory of each step is also decoded token by token, which shows the
chat template's markers and the place where the weights changed.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from buffer.messages import Batch, DecodedTrajectory, Episode, Piece, TokenSequence, Trajectory
from buffer.text import printable, shortened

PIECE_CHARS = 2000
MOST_PIECES = 60
LABEL_WIDTH = 11

Message = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """One message as a block of text."""

    role: str
    text: str
    reward: float | None = None  # only a reply that the model sampled has one


def turns_of(episode: Episode) -> list[Turn]:
    """The episode for a page, with every field of each message."""
    turns = []
    for message, reward in _with_rewards(episode):
        role = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
        fields = [
            _plain(value) if key == "content" else f"{key}: {_plain(value)}"
            for key, value in message.items()
            if key not in ("role", "name") and value is not None
        ]
        turns.append(Turn(role, "\n".join(fields), reward))
    return turns


def episode_lines(episode: Episode) -> Iterator[str]:
    """The episode for a terminal. Pass the lines to `for_terminal`."""
    task = f", task {episode.task}" if episode.task else ""
    yield f"== Step {episode.step}, prompt {episode.prompt_id}, sample {episode.sample}{task}"
    yield _outcome(episode)
    for message, reward in _with_rewards(episode):
        if reasoning := message.get("reasoning_content"):
            yield from _quoted("reasoning", _plain(reasoning))
        name = f"[{message['name']}] " if message.get("name") else ""
        yield from _quoted(str(message.get("role")), name + _plain(message.get("content") or ""))
        for call in message.get("tool_calls") or []:
            yield from _quoted("tool call", _plain(call))
        if reward is not None and len(episode.turn_rewards) > 1:
            yield f"{'':>{LABEL_WIDTH}} = reward {reward:g}"
    if episode.error:
        yield from _quoted("error", episode.error.rstrip("\n"))


def trajectory_lines(sample: DecodedTrajectory) -> Iterator[str]:
    """A decoded trajectory for a terminal. Pass the lines to `for_terminal`."""
    rewards = " ".join(f"{reward:.3g}" for reward in sample.rewards)
    rewards += f", and {sample.unscored} with no score" if sample.unscored else ""
    yield f"A trajectory of prompt {sample.prompt_id}, trained on in step {sample.step}"
    yield f"Salt {sample.salt}. Reward {sample.reward:.3g}; its group's: {rewards}"
    version = sample.start_version
    for piece in sample.pieces:
        if piece.version is not None and piece.version != version:
            yield f"  -- the weights changed from version {version} to {piece.version} --"
            version = piece.version
        label = f"model v{version}" if piece.source == "model" else piece.source
        yield from (f"  {line}" for line in _quoted(label, piece.text.strip("\n")))
    if sample.omitted:
        yield f"  and {sample.omitted} more parts"


def for_terminal(lines: Iterable[str]) -> str:
    """Join lines, with their control characters escaped. A line break inside one, as in an id, is escaped too."""
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def decode_one(batch: Batch, decode: Callable[[list[int]], str]) -> DecodedTrajectory:
    """Decode one of the batch's trajectories, preferably one during which the weights changed."""

    def spans_a_sync(trajectory: Trajectory) -> bool:
        return len({span.version for sequence in trajectory.sequences for span in sequence.spans}) > 1

    everything = [(group, trajectory) for group in batch.groups for trajectory in group.trajectories]
    candidates = [pair for pair in everything if spans_a_sync(pair[1])] or everything
    group, trajectory = candidates[batch.step % len(candidates)]
    pieces = [piece for sequence in trajectory.sequences for piece in _pieces(sequence, decode)]
    return DecodedTrajectory(
        step=batch.step,
        prompt_id=group.prompt_id,
        salt=group.salt_text,
        start_version=group.start_version,
        reward=trajectory.reward,
        rewards=[other.reward for other in group.trajectories],
        finish=trajectory.finish,
        pieces=pieces[:MOST_PIECES],
        omitted=max(0, len(pieces) - MOST_PIECES),
        unscored=len(group.unscored),
    )


def _pieces(sequence: TokenSequence, decode: Callable[[list[int]], str]) -> Iterator[Piece]:
    def text(start: int, end: int) -> str:
        return shortened(decode(sequence.tokens[start:end].tolist()), PIECE_CHARS)

    done = 0
    for span in sequence.spans:
        if span.start > done:
            yield Piece("environment" if done else "prompt", text(done, span.start))
        yield Piece("model", text(span.start, span.end), span.version)
        done = span.end


def _with_rewards(episode: Episode) -> list[tuple[Message, float | None]]:
    """Each message, with its reward if the model sampled it.

    The prompt may hold assistant messages as examples, so the rewards are matched from the end. With three
    assistant messages and the rewards [0, 1], the messages get None, 0 and 1.
    """
    replies = [index for index, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    rewards = dict(zip(reversed(replies), reversed(episode.turn_rewards), strict=False))
    return [(message, rewards.get(index)) for index, message in enumerate(episode.messages)]


def _outcome(episode: Episode) -> str:
    def listed(values: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in values.items())

    if episode.reward is not None:
        score = f"Reward {episode.reward:g}"
    else:
        score = "No score" if episode.error else "No score, since the task gave None"
    parts = f" ({listed(episode.rewards)})" if episode.rewards else ""
    metrics = f". Metrics: {listed(episode.metrics)}" if episode.metrics else ""
    return f"{score}{parts}. Finish: {episode.finish}{metrics}"


def _quoted(label: str, text: str) -> Iterator[str]:
    """Each line of the text follows a `|`, so that what a model wrote cannot be mistaken for our own output."""
    for number, line in enumerate(text.split("\n")):
        yield f"{'' if number else label:>{LABEL_WIDTH}} | {line}"


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
