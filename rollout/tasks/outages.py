"""Tells a task that is down, as when its judge is, from one that fails on a particular reply.

The text of an error cannot tell those apart. So when something has failed, the task is given an episode that it has
scored before, with the same replies. If that now fails too, the fault is not the reply's, and the worker waits.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from buffer.messages import Group, Prompt
from rollout.errors import EpisodeError

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 4.0  # in seconds
MOST_OUTAGES = 3  # that one attempt waits out, since it may itself be what brings the judge down

Replay = Callable[[Prompt, Group], Awaitable[bool]]
"""Plays a group's best episode again from its recorded replies, and returns whether that got through."""


async def pause(failures: int) -> None:
    await anyio.sleep(min(FIRST_PAUSE * 2 ** min(failures, 10), LONGEST_PAUSE))


async def persist(
    attempt: Callable[[], Awaitable[T]],
    on: type[EpisodeError],
    retries: int,
    wait_out_outage: Callable[[str], Awaitable[bool]],
) -> T:
    """Repeats `attempt` while it raises `on`: `retries` times, and as often again after each outage."""
    failures = outages = 0
    while True:
        try:
            return await attempt()
        except on as error:
            if failures < retries:
                await pause(failures)
                failures += 1
            elif outages < MOST_OUTAGES and await wait_out_outage(str(error)):
                failures, outages = 0, outages + 1
            else:
                raise


class OutageWatch:
    """Watches one task. It lives in the worker, so that it outlasts the task's processes."""

    def __init__(self, seconds: float, tell: Callable[[str], Awaitable[None]]) -> None:
        self._seconds = seconds
        self._tell = tell
        self._known_good: tuple[Prompt, Group] | None = None
        self._best = -math.inf
        self._down_since = math.inf

    def note(self, prompt: Prompt, group: Group) -> None:
        """Keeps the group with the highest reward. A low one may have been given without asking the judge."""
        best = max((one.reward for one in group.trajectories if one.scored), default=None)
        if best is not None and best >= self._best:
            self._best, self._known_good, self._down_since = best, (prompt, group), math.inf

    async def wait_out(self, replay: Replay, error: str) -> bool:
        """True if the task was down, and is up again. False if it works, stays down, or has never worked."""
        failures = 0
        while self._known_good:
            if await replay(*self._known_good):
                self._down_since = math.inf
                return failures > 0
            if self._down_since == math.inf:
                self._down_since = time.monotonic()
                await self._tell(
                    f"Waiting up to env.outage_s = {self._seconds:g} for the task, which since {time.strftime('%X')} "
                    f"fails even on replies that it has scored: {error}"
                )
            if time.monotonic() - self._down_since > self._seconds:
                log.warning("The task is still down after env.outage_s, so its failures now count")
                self._known_good, self._best = None, -math.inf
                break
            await pause(failures)
            failures += 1
        return False
