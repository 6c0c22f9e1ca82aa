"""Plays and scores the episodes of one group, in the process that has the task's code."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import msgspec

from buffer.errors import first_error
from buffer.messages import Trajectory
from rollout.chat.conversation import Conversation
from rollout.chat.messages import Row
from rollout.chat.template import Chat
from rollout.errors import EpisodeError, TaskRaised, as_own_error
from rollout.limits import LARGEST_METRIC
from rollout.settings import WorkerSpec
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.calls import Caller, is_async
from rollout.tasks.outages import persist
from rollout.tasks.registry import Tasks
from rollout.tasks.rewards import Verdict, score
from rollout.tasks.submission import Submission
from rollout.tasks.task import Environment

HURRIED_CLOSE_SECONDS = 5.0  # for an environment's close(), after a failure or a cancellation

ScoreElsewhere = Callable[[list[Submission], bool], Awaitable[list[Verdict] | None]]
"""Has `LocalPlayer.score` called in another process, for the job's row. None if there is no process to spare."""


@dataclass(frozen=True)
class LocalPlayer:
    spec: WorkerSpec
    chat: Chat
    tasks: Tasks
    warn: Callable[[str], None]
    new_caller: Callable[[float, str], Caller] = Caller
    in_turn: bool = False  # play a group's episodes one after another, for someone who watches or debugs them

    async def play(
        self, job: Job, worker: Callbacks, elsewhere: ScoreElsewhere | None = None
    ) -> list[Trajectory]:
        return await _GroupPlay(self, job, worker, elsewhere).run()

    def opened(self, row: str, images: dict[str, bytes]) -> Row:
        """A new copy of the row, which the task may change."""
        return self.chat.album(images).opened(msgspec.json.decode(row))

    async def score(self, row: Row, shown: list[Submission], together: bool, caller: Caller) -> list[Verdict]:
        """Call the reward functions that see the whole group if `together`, and else the others."""
        task = self.tasks.of(row)
        rewards = [reward for reward in task.rewards if reward.sees_group == together]
        return await score(rewards, task.args, row, shown, caller)


class _GroupPlay:
    def __init__(
        self, player: LocalPlayer, job: Job, worker: Callbacks, elsewhere: ScoreElsewhere | None
    ) -> None:
        self._player = player
        self._job = job
        self._worker = worker
        self._elsewhere = elsewhere
        self._task = player.tasks.of(msgspec.json.decode(job.row))

    async def run(self) -> list[Trajectory]:
        count = 1 if self._job.is_trial and not self._task.scores_groups else self._job.episodes
        episodes = [self._new_episode(number) for number in range(count)]
        try:
            async with anyio.create_task_group() as playing:
                for episode in episodes:
                    if self._player.in_turn:
                        await self._play(episode)
                    else:
                        playing.start_soon(self._play, episode)
        except ExceptionGroup as errors:
            raise first_error(errors) from None
        if self._task.scores_groups:
            await self._score_group([episode for episode in episodes if not episode.conversation.error])
        for name in {name for episode in episodes for name in episode.conversation.log.unusable}:
            self._player.warn(
                f"The metric {name!r} is not always a finite number under {LARGEST_METRIC:g}. Only those are logged"
            )
        return [episode.conversation.trajectory() for episode in episodes]

    def _new_episode(self, number: int) -> Environment:
        player, job = self._player, self._job
        generate = partial(self._worker.generate, number)
        seed = (*job.seed, number)
        conversation = Conversation(generate, player.chat, player.spec, job.temperature, seed, job.images)
        return self._task.environment(
            self._task, player.opened(job.row, job.images), self._new_caller(), conversation
        )

    def _new_caller(self) -> Caller:
        return self._player.new_caller(self._player.spec.env.timeout_s, self._job.group)

    async def _play(self, episode: Environment) -> None:
        conversation, submission = episode.conversation, episode.submission
        close_seconds = HURRIED_CLOSE_SECONDS
        with _failing([episode]), closing(episode.caller):
            try:
                await episode.play()
                conversation.require_a_reply()
                submission.finished = conversation.finish == "done"
                submission.version, submission.steps = self._job.version, self._player.spec.steps
                await self._score([episode], episode.caller, together=False)
                close_seconds = math.inf
            finally:
                with anyio.move_on_after(close_seconds, shield=True):
                    await episode.close()
        conversation.stop_clock()

    async def _score_group(self, episodes: list[Environment]) -> None:
        began = time.monotonic()
        with _failing(episodes), closing(self._new_caller()) as caller:
            await self._score(episodes, caller, together=True)
        for episode in episodes:
            episode.conversation.env_seconds += time.monotonic() - began

    async def _score(self, episodes: list[Environment], caller: Caller, *, together: bool) -> None:
        """A reward function that raises is called again on the same replies."""
        functions = [reward.function for reward in self._task.rewards if reward.sees_group == together]
        if not (functions and episodes):
            return
        shown = [episode.submission for episode in episodes]
        # A plain function is best off in a process of its own. It stays here if it may need what a tool has left here.
        can_move = not (all(map(is_async, functions)) or any(episode.has_state for episode in episodes))

        async def attempt() -> list[Verdict]:
            if can_move and self._elsewhere and (verdicts := await self._elsewhere(shown, together)):
                return verdicts
            row = self._player.opened(self._job.row, self._job.images)
            return await self._player.score(row, shown, together, caller)

        if self._job.is_trial:
            verdicts = await attempt()
        else:
            verdicts = await persist(
                attempt, TaskRaised, self._player.spec.env.retries, self._worker.wait_out_outage
            )
        for episode, verdict in zip(episodes, verdicts, strict=True):
            with _failing([episode]):
                episode.conversation.log.add_notes(verdict.notes)
                if verdict.error:
                    raise EpisodeError(verdict.error)
                episode.conversation.add_score(verdict.reward, verdict.parts, verdict.metrics)
                episode.conversation.partly_scored |= verdict.partial


@contextmanager
def _failing(episodes: list[Environment]) -> Iterator[None]:
    """An EpisodeError in the block fails these episodes alone. Any other, such as the engine's, ends the group."""
    try:
        yield
    except Exception as raised:
        if not isinstance(error := as_own_error(raised), EpisodeError):
            raise error from None
        for episode in episodes:
            episode.conversation.fail(str(error))
