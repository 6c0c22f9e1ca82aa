"""Starts the player that a run's settings ask for, and tries a task out on it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
from msgspec.structs import replace

from buffer.messages import Trajectory
from buffer.text import printable, shortened
from buffer.waiting import in_background
from rollout.chat.template import Chat
from rollout.engines.base import Sampler
from rollout.errors import EpisodeError
from rollout.limits import ERROR_CHARS
from rollout.settings import WorkerSpec
from rollout.tasks.agent_apis.server import agent_server
from rollout.tasks.boundary import Callbacks, Job, Player
from rollout.tasks.play import LocalPlayer
from rollout.tasks.processes.pool import Pool
from rollout.tasks.registry import Tasks


@asynccontextmanager
async def open_player(spec: WorkerSpec, chat: Chat, warn: Callable[[str], None]) -> AsyncIterator[Player]:
    """It plays in a pool of processes, none of which outlives this block. With `env.processes` = 0 it plays here."""
    if spec.env.processes == 0:
        tasks = await anyio.to_thread.run_sync(Tasks, spec.env, spec.workdir, abandon_on_cancel=True)
        async with agent_server(warn):
            yield LocalPlayer(spec, chat, tasks, warn)
    else:
        pool = Pool(spec, chat, warn)
        async with in_background(pool.run):
            yield pool


async def play_all(player: Player, job: Job, worker: Callbacks) -> list[Trajectory]:
    """If the group fails as a whole, as when it crashes its process, each episode is returned as failed."""
    try:
        return await player.play(job, worker)
    except EpisodeError as error:
        text = printable(shortened(str(error), ERROR_CHARS))
        return [Trajectory(sequences=[], reward=0.0, scored=False, error=text, turns=0)] * job.episodes


async def no_outage(_error: str) -> bool:
    """For a job that waits out no outage."""
    return False


async def trial(player: Player, job: Job, engines: Sequence[Sampler]) -> list[Trajectory]:
    """Plays the job once to see whether its task works. Each episode has its replies from one of `engines`."""
    worker = Callbacks(lambda episode, request: engines[episode].generate(request), no_outage)
    return await play_all(player, replace(job, episodes=len(engines), is_trial=True), worker)
