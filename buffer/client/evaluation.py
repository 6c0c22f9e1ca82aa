"""Has the workers score prompts at the current version, outside admission and the ledger."""

import itertools
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from buffer.client.connection import RedisConnection
from buffer.client.session import RedisOutOfSync, Session
from buffer.messages import Episode, Prompt
from buffer.waiting import Reminder

WINDOW = 512  # the most evaluation prompts that are in Redis at a time


class Score(Struct, frozen=True):
    """One prompt's rewards and the versions that really produced them, or why it has none."""

    ticket: int
    rewards: list[float] = []
    start_version: int = 0
    end_version: int = 0
    error: str = ""
    episodes: list[Episode] = []  # the trainer fills in their step and task
    images: dict[str, bytes] = {}  # small copies of those images that the prompt does not have


_decode_score = msgspec.json.Decoder(Score).decode


class _Progress(Struct):
    cursors: dict[str, str]
    open: int
    # Each score stays JSON text, because Lua would round its numbers and turn its empty lists into tables.
    scores: list[str] = []
    leases_lost: bool = False


async def evaluate(
    session: Session, connection: RedisConnection, prompts: Iterable[Prompt], version: int
) -> list[Score]:
    """One score for each prompt, in their order. Prompts that Redis loses meanwhile are issued again."""
    remaining = iter(prompts)
    open_prompts: dict[int, Prompt] = {}
    scores: dict[int, Score] = {}
    remind = Reminder()

    async def exchange() -> _Progress:
        progress = await session.call("evaluate", _Progress, version=version)
        for score in map(_decode_score, progress.scores):
            if open_prompts.pop(score.ticket, None):
                scores[score.ticket] = score
        if progress.leases_lost:
            raise RedisOutOfSync("Redis has lost the leases of groups in flight.")
        lost = list(open_prompts.values()) if progress.open != len(open_prompts) else []
        new = list(itertools.islice(remaining, WINDOW - len(open_prompts)))
        open_prompts.update((prompt.ticket, prompt) for prompt in new)
        if lost or new:
            await session.call("issue_evaluation", dict, prompts=lost + new)
        return progress

    while True:
        progress = await session.do(exchange)
        if not open_prompts:
            return [scores[ticket] for ticket in sorted(scores, reverse=True)]
        remind(f"Evaluating version {version}: {len(scores)} prompts done")
        await connection.wait(progress.cursors, session.lease_ms / 5000)
