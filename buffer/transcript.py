"""One trajectory as text, for people. It shows the exact tokens, so the template's markers are in it."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from buffer.cli import shortened
from buffer.messages import Batch, TokenSequence, Trajectory

PIECE_CHARS = 2000
MOST_PIECES = 60


class Piece(Struct, frozen=True):
    source: Literal["prompt", "model", "environment"]
    text: str
    version: int | None = None  # of the weights that sampled it


class Transcript(Struct, frozen=True):
    step: int
    prompt_id: str
    salt: str
    start_version: int
    reward: float
    rewards: list[float]  # of its whole group
    finish: str
    pieces: list[Piece]
    omitted: int = 0  # further pieces
    unscored: int = 0  # further episodes of its group, which have no reward


def transcribe(batch: Batch, decode: Callable[[list[int]], str]) -> Transcript:
    """Pick a trajectory, preferably one whose weights changed mid-way. The pick rotates with the step."""

    def versions(trajectory: Trajectory) -> int:
        return len({span.version for sequence in trajectory.sequences for span in sequence.spans})

    everything = [(group, trajectory) for group in batch.groups for trajectory in group.trajectories]
    candidates = [pair for pair in everything if versions(pair[1]) > 1] or everything
    group, trajectory = candidates[batch.step % len(candidates)]
    pieces = [piece for sequence in trajectory.sequences for piece in _pieces(sequence, decode)]
    return Transcript(
        batch.step,
        group.prompt_id,
        group.salt_text,
        group.start_version,
        trajectory.reward,
        [other.reward for other in group.trajectories],
        trajectory.finish,
        pieces[:MOST_PIECES],
        max(0, len(pieces) - MOST_PIECES),
        len(group.unscored),
    )


def _pieces(sequence: TokenSequence, decode: Callable[[list[int]], str]) -> Iterator[Piece]:
    def text(start: int, end: int) -> str:
        return shortened(decode(sequence.tokens[start:end].tolist()), PIECE_CHARS)

    done = 0
    for span in sequence.spans:
        if span.start > done:
            yield Piece("environment" if done else "prompt", text(done, span.start))
        yield Piece("model", text(span.start, done := span.end), span.version)
