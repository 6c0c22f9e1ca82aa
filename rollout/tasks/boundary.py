"""All that passes between the worker and the code that plays a task.

The worker hands over a `Job`, and gets the group's trajectories back. In between it answers requests for replies. The
player never sees Redis, the engine or the cache salt. It is in another process, unless `env.processes` is 0.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from buffer.messages import Trajectory
from rollout.engines.base import Completion, Request


class Job(Struct, frozen=True, kw_only=True):
    """A group to play."""

    group: str  # the id of its lease
    row: str  # JSON
    episodes: int
    temperature: float
    seed: tuple[int, ...] = ()
    version: int = 0  # of the weights that the group begins with
    interruptions: int = 0  # how often a process that it shared with other groups has died
    # A trial only finds out whether the task works. Nothing in it is tried again, and it has a single episode unless a
    # reward function needs the whole group.
    is_trial: bool = False
    images: dict[str, bytes] = {}  # the files of the row's images, by name


@dataclass(frozen=True)
class Callbacks:
    """What a player may ask of the worker while it plays a job."""

    generate: Callable[[int, Request], Awaitable[Completion]]
    """A reply for the episode with this number."""

    wait_out_outage: Callable[[str], Awaitable[bool]]
    """A reward function has used up its retries with this error. True if the whole task was down, and is up again."""


class Player(Protocol):
    async def play(self, job: Job, worker: Callbacks) -> list[Trajectory]:
        """A trajectory for each episode, with its score or its failure. A failure of all of them may raise instead."""
