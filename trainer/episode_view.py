"""How an episode is shown to people, by `trainer.episodes`, by the status command and by the report.

An episode is shown as its row, its messages and its notes. One trajectory of each step is also decoded token by
token, which shows the chat template's markers and the place where the weights changed.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from buffer.messages import Batch, DecodedTrajectory, Episode, Piece, TokenSequence, Trajectory
from buffer.text import printable, shortened
from rollout.chat.image_files import preview
from rollout.chat.images import MARK

PIECE_CHARS = 2000
MOST_PIECES = 60
LABEL_WIDTH = 11

Message = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """One block of an episode's page: a message, or something about the episode, such as its row."""

    role: str
    text: str
    reward: float | None = None  # only a reply that the model sampled has one
    is_remark: bool = False  # the text is ours
    images: tuple[str, ...] = ()  # the names of those in the text of which the episode has a preview


@dataclass(frozen=True)
class _Part:
    message: Message
    reward: float | None = None
    caption: str = ""  # which reply it is, and whose, where the order of the messages does not tell


def with_previews(episodes: list[Episode], files: dict[str, bytes]) -> list[Episode]:
    """Gives each of one prompt's episodes a small copy of the images that it names."""
    if not files:
        return episodes
    small = {name: preview(file) for name, file in files.items()}
    named = (MARK.findall(json.dumps([episode.row, episode.messages])) for episode in episodes)
    return [
        replace(episode, images={name: small[name] for name in names if name in small})
        for episode, names in zip(episodes, named, strict=True)
    ]


def turns_of(episode: Episode) -> list[Turn]:
    """The episode for a page, with every field of each message."""
    turns = []
    for part in _parts(episode):
        if isinstance(part, str):
            turns.append(Turn("", part, is_remark=True))
            continue
        role = " ".join(str(part.message[key]) for key in ("role", "name") if part.message.get(key))
        fields = [
            _plain(value) if key == "content" else f"{key}: {_plain(value)}"
            for key, value in part.message.items()
            if key not in ("role", "name") and value is not None
        ]
        text = "\n".join(fields)
        images = tuple(name for name in MARK.findall(text) if name in episode.images)
        turns.append(Turn(part.caption or role, text, part.reward, images=images))
    return turns


def episode_lines(episode: Episode) -> Iterator[str]:
    """The episode for a terminal. Pass the lines to `for_terminal`."""
    task = f", task {episode.task}" if episode.task else ""
    yield f"== Step {episode.step}, prompt {episode.prompt_id}, sample {episode.sample}{task}"
    yield _outcome(episode)
    for part in _parts(episode):
        if isinstance(part, str):
            yield f"{'':>{LABEL_WIDTH}} * {part}"
            continue
        message = part.message
        if reasoning := message.get("reasoning_content"):
            yield from _quoted("reasoning", _plain(reasoning))
        name = f"[{message['name']}] " if message.get("name") else ""
        yield from _quoted(str(message.get("role")), name + _plain(message.get("content") or ""))
        for call in message.get("tool_calls") or []:
            yield from _quoted("tool call", _plain(call))
        has_own_reward = part.reward is not None and len(episode.turn_rewards) > 1
        has_own_reward &= not (episode.roles or episode.error)
        if footer := [
            *filter(None, [part.caption]),
            *([f"reward {part.reward:g}"] if has_own_reward else []),
        ]:
            yield f"{'':>{LABEL_WIDTH}} = {', '.join(footer)}"
    if episode.error:
        yield from _quoted("error", episode.error.rstrip("\n"))


def print_episode(episode: Episode) -> None:
    text, encoding = for_terminal(episode_lines(episode)), sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)


def trajectory_lines(sample: DecodedTrajectory) -> Iterator[str]:
    """A decoded trajectory for a terminal. Pass the lines to `for_terminal`."""
    rewards = " ".join(f"{reward:.3g}" for reward in sample.rewards)
    rewards += f", and {sample.unscored} with no score" if sample.unscored else ""
    yield f"A trajectory of prompt {sample.prompt_id}, trained on in step {sample.step}"
    yield f"Salt {sample.salt}. Reward {sample.reward:.3g}; its group's: {rewards}"
    yield from pieces_lines(sample)


def pieces_lines(sample: DecodedTrajectory) -> Iterator[str]:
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


def _parts(episode: Episode) -> Iterator[_Part | str]:
    """The row, the messages with our remarks between them, and the task's notes. A remark is given as its text."""
    for name, value in episode.row.items():
        if value is not None and not (name == "prompt" and _is_opening(value, episode.messages)):
            yield _Part({"role": "row", "name": name, "content": _plain(value)})
    replies, remarks = _replies(episode), defaultdict(list)
    for remark in episode.remarks:
        remarks[remark.after].append(remark)
    for index in range(len(episode.messages) + 1):
        for remark in remarks[index]:
            yield remark.text + (". The model never saw this:" if remark.unseen else "")
            yield from map(_Part, remark.unseen)
        for message in episode.messages[index : index + 1]:
            yield _Part(message, *replies.get(index, ()))
    for name, note in episode.notes.items():
        yield _Part({"role": "note", "name": name, "content": note})


def _is_opening(prompt: Any, messages: list[Message]) -> bool:
    return bool(messages) and prompt in (
        messages[0].get("content"),
        messages[: len(prompt) if isinstance(prompt, list) else 0],
    )


def _replies(episode: Episode) -> dict[int, tuple[float, str]]:
    """The reward and the caption of each message that the model sampled, by its index.

    Earlier releases did not store which those are. The prompt may hold assistant messages as examples, so the last
    ones are taken.
    """
    said = [index for index, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    indices = episode.replies or said[max(0, len(said) - len(episode.turn_rewards)) :]
    captions = [
        f"reply {number}" if len(indices) > 1 and episode.remarks else ""
        for number in range(1, len(indices) + 1)
    ]
    for number, role in enumerate(episode.reply_roles):
        captions[number] = f"reply {number + 1}, as {role}"
        if episode.roles:
            reward = episode.roles.get(role)
            captions[number] += " (not trained)" if reward is None else f" (reward {reward:g})"
    return dict(zip(indices, zip(episode.turn_rewards, captions, strict=False), strict=False))


def _outcome(episode: Episode) -> str:
    def listed(values: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in values.items())

    if episode.reward is not None:
        score = f"Reward {episode.reward:g}"
    else:
        score = f"No score, since the task {'failed' if episode.error else 'gave None'}"
    parts = f" ({listed(episode.rewards)})" if episode.rewards else ""
    metrics = f". Metrics: {listed(episode.metrics)}" if episode.metrics else ""
    finish = "" if episode.error else f". Finish: {episode.finish}"
    return f"{score}{parts}{finish}{metrics}"


def _quoted(label: str, text: str) -> Iterator[str]:
    """Each line of the text follows a `|`, so that what a model wrote cannot be mistaken for our own output."""
    for number, line in enumerate(text.split("\n")):
        yield f"{'' if number else label:>{LABEL_WIDTH}} | {line}"


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
