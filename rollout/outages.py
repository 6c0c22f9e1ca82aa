"""Tells a task that is down, as when its judge is, from one that fails on a particular reply.

The text of an error cannot tell those apart. So when something has failed, the task is given a group that it has scored
before, with the same replies. If that now fails too, the fault is not the reply's, and the worker waits.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from buffer.messages import Group, Prompt
from buffer.waiting import Reminder
from rollout.errors import EpisodeError

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 4.0  # in seconds
MOST_OUTAGES = 3  # for one attempt, which may itself be what brings the judge down

Replay = Callable[[Prompt, Group], Awaitable[bool]]
"""Plays a group again from its recorded replies, and returns whether any of its episodes got through."""


async def pause(failures: int) -> None:
    await anyio.sleep(min(FIRST_PAUSE * 2 ** min(failures, 10), LONGEST_PAUSE))


class OutageWatch:
    """For one task, in one worker."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._known_good: tuple[Prompt, Group] | None = None
        self._best = -math.inf
        self._checking = anyio.Lock()
        self._checked_at = self._recovered_at = -math.inf
        self._gave_up = False

    def note(self, prompt: Prompt, group: Group) -> None:
        """Keeps the group with the highest reward. A low one may have been given without asking the judge."""
        best = max((one.reward for one in group.trajectories if one.scored), default=None)
        if best is not None and best >= self._best:
            self._best, self._known_good = best, (prompt, group)

    async def persist(
        self, attempt: Callable[[], Awaitable[T]], on: type[EpisodeError], retries: int, replay: Replay
    ) -> T:
        """Repeats `attempt` while it raises `on`: `retries` times, and as often again after each outage."""
        failures = outages = 0
        while True:
            began = time.monotonic()
            try:
                return await attempt()
            except on as error:
                if failures < retries:
                    await pause(failures)
                    failures += 1
                    continue
                await self._wait_until_up(replay, error)
                if self._recovered_at < began or outages == MOST_OUTAGES:
                    raise
                failures, outages = 0, outages + 1

    async def _wait_until_up(self, replay: Replay, error: EpisodeError) -> None:
        """One caller checks, for all that have failed by the time that it is done."""
        failed_at = time.monotonic()
        async with self._checking:
            if self._checked_at >= failed_at or self._gave_up or not self._known_good:
                return
            deadline, remind, failures = time.monotonic() + self._seconds, Reminder(delay=0), 0
            while not await replay(*self._known_good):
                if time.monotonic() >= deadline:
                    log.warning("The task is still down after env.outage_s, so failures now count")
                    self._gave_up = True
                    return
                remind(
                    f"Waiting for the task, which fails even on replies that it has scored before: {error}"
                )
                await pause(failures)
                failures += 1
            self._checked_at = time.monotonic()
            if failures:
                self._recovered_at = self._checked_at
