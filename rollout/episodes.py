"""Plays and scores the episodes of one group, all on one engine and under one salt."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio
import msgspec
from msgspec.structs import replace

from buffer.errors import SaltstreamError, first_error
from buffer.messages import Group, Lease, Prompt, Trajectory
from rollout.chat.conversation import Conversation
from rollout.chat.template import Chat
from rollout.engines.base import Sampler
from rollout.engines.dictated import Dictated
from rollout.errors import EpisodeError, TaskRaised
from rollout.limits import LARGEST_METRIC
from rollout.outages import OutageWatch, pause
from rollout.salt import WeightVersion, salt_for
from rollout.scores import settle
from rollout.settings import WorkerSpec
from rollout.tasks.base import Environment, closing, judging, record_verdict
from rollout.tasks.registry import TaskPlayer
from rollout.tasks.step import Submission

log = logging.getLogger(__name__)

NO_SCORE = "The task gave no episode of this prompt a score. A reward must be a number, not None"


async def _log(text: str) -> None:
    log.warning(text)


@dataclass(frozen=True)
class Episodes:
    run_id: str
    spec: WorkerSpec
    chat: Chat
    tasks: TaskPlayer
    engine: Sampler
    warn: Callable[[str], None] = log.warning
    tell_of_outage: Callable[[str], Awaitable[None]] = _log
    _watches: dict[str, OutageWatch] = field(default_factory=dict)  # by the rows' `env_class`

    async def play_group(self, lease: Lease, worker: str, dtype: str) -> Group:
        """A failure of the task costs only its episode.

        If no episode of a training prompt is left, this raises EpisodeError, and the prompt is tried again with new
        replies. An evaluation's group is returned as it is, since a second draw would raise its figures.
        """
        prompt, started_at = lease.prompt, time.time()
        start = WeightVersion(self.run_id, lease.lineage, lease.start_version)
        salt = salt_for(self.spec.run_name, start) if self.spec.generator.use_cache_salt else None
        settings = self.spec.generator
        samples = (prompt.is_evaluation and settings.eval_samples) or settings.n_samples_per_prompt
        route = str(msgspec.json.decode(prompt.row).get("env_class"))
        watch = self._watches.setdefault(route, OutageWatch(self.spec.env.outage_s, self.tell_of_outage))
        conversations: list[Conversation] = []

        async def attempt() -> None:
            # After an outage, an evaluation goes on from the replies that it had. Training needs fresh logprobs.
            earlier = conversations if prompt.is_evaluation else []
            engines = [self._repeating(lease, one.trajectory(), self.engine) for one in earlier]
            conversations[:] = self._conversations(lease, engines or [self.engine] * samples, salt)
            await self._play(lease, conversations, watch)
            errors = [one.error for one in conversations if one.error]
            if errors and not any(one.scored for one in conversations):
                raise EpisodeError(errors[0])

        failure = ""
        try:
            await watch.persist(attempt, EpisodeError, 0, partial(self._replay, lease))
        except EpisodeError as error:
            failure = str(error)
        rewarded, unscored = settle(
            [one.trajectory() for one in conversations], self.spec.env.unfinished_reward
        )
        if (failure or not rewarded) and not prompt.is_evaluation:
            if lease.attempt < self.spec.env.retries:
                await pause(lease.attempt)
            raise EpisodeError(failure or NO_SCORE)
        for name in {name for conversation in conversations for name in conversation.log.unusable}:
            self.warn(
                f"The metric {name!r} is not always a finite number under {LARGEST_METRIC:g}. Only those are logged"
            )
        group = Group(
            ticket=prompt.ticket,
            prompt_id=prompt.prompt_id,
            epoch=prompt.epoch,
            lineage=lease.lineage,
            start_version=lease.start_version,
            salt=salt,
            worker=worker,
            trajectories=rewarded,
            unscored=unscored,
            dtype=dtype,
            started_at=started_at,
            seconds=time.time() - started_at,
        )
        watch.note(prompt, group)
        return group

    def preview(self, group: Group) -> str:
        """The end of the first trajectory's prompt, and its first reply."""
        if not group.sequences:
            return ""
        sequence = group.sequences[0]
        tokens, reply = sequence.tokens, sequence.spans[0]
        asked = self.chat.plain_text(tokens[max(0, reply.start - 48) : reply.start].tolist())
        return f"...{asked[-100:]} => {self.chat.plain_text(tokens[reply.start : reply.end][:64].tolist())}"

    def _conversations(self, lease: Lease, engines: list[Sampler], salt: str | None) -> list[Conversation]:
        spec, prompt = self.spec, lease.prompt
        if prompt.is_evaluation and spec.eval.temperature is not None:
            spec = replace(spec, generator=replace(spec.generator, temperature=spec.eval.temperature))
        start = WeightVersion(self.run_id, lease.lineage, lease.start_version)
        return [
            Conversation(
                engine, self.chat, spec, start, salt, (spec.seed, prompt.ticket, lease.attempt, sample)
            )
            for sample, engine in enumerate(engines)
        ]

    async def _play(self, lease: Lease, conversations: list[Conversation], watch: OutageWatch | None) -> None:
        """Leaves each episode's score or failure in its conversation. With a `watch`, scoring is tried again."""
        submitted: dict[Conversation, Submission] = {}

        async def environment() -> Environment:
            row = msgspec.json.decode(lease.prompt.row)  # each may change its own copy
            return await self.tasks.environment(row, lease, self.spec.generator.max_turns)

        async def score(scorer: Environment, episodes: list[Conversation], *, together: bool) -> None:
            attempt = partial(scorer.score, [submitted[one] for one in episodes], together)
            if watch:
                replay = partial(self._replay, lease)
                attempt = partial(watch.persist, attempt, TaskRaised, self.spec.env.retries, replay)
            with _costing(episodes):
                for conversation, verdict in zip(episodes, await attempt(), strict=True):
                    with _costing([conversation]):
                        record_verdict(verdict, conversation)

        async def play(conversation: Conversation) -> None:
            with _costing([conversation]):
                async with closing(await environment()) as own:
                    await own.play(conversation)
                    conversation.require_a_reply()
                    if own.scores_episodes or own.scores_groups:
                        submitted[conversation] = own.completion.submission(
                            conversation.finish == "done", lease.start_version, self.spec.steps
                        )
                    if own.scores_episodes:
                        await score(own, [conversation], together=False)
            conversation.stop_clock()

        with _costing(conversations):
            async with judging(await environment()) as judge:
                async with anyio.create_task_group() as episodes:
                    for conversation in conversations:
                        episodes.start_soon(play, conversation)
                if judge.scores_groups and (left := [one for one in conversations if not one.error]):
                    began = time.monotonic()
                    await score(judge, left, together=True)
                    for conversation in left:
                        conversation.env_seconds += time.monotonic() - began

    async def _replay(self, lease: Lease, prompt: Prompt, group: Group) -> bool:
        """It runs under the lease that asks for it, so it can use any process that this is holding."""
        lease = replace(lease, prompt=prompt)
        best_first = sorted(group.trajectories, key=lambda one: (one.scored, one.reward), reverse=True)
        task = await self.tasks.environment(msgspec.json.decode(prompt.row), lease, 1)
        engines = [
            self._repeating(lease, one) for one in (best_first if task.scores_groups else best_first[:1])
        ]
        await self._play(lease, conversations := self._conversations(lease, engines, None), None)
        return not conversations[0].error

    def _repeating(self, lease: Lease, played: Trajectory, then: Sampler | None = None) -> Sampler:
        replies = [
            played.sequences[turn.sequence].tokens[turn.start : turn.end].tolist()
            for turn in played.transitions
        ]
        return Dictated(replies, str(WeightVersion(self.run_id, lease.lineage, lease.start_version)), then)


@contextmanager
def _costing(conversations: list[Conversation]) -> Iterator[None]:
    """A failure of the task ends these episodes. So does a fault of ours that some reply or row has brought out."""
    try:
        yield
        return
    except Exception as errors:
        error = first_error(errors)
        if isinstance(error, SaltstreamError) and not isinstance(error, EpisodeError):
            raise error from None
        text = str(error)
        if not isinstance(error, EpisodeError):
            details = "".join(traceback.format_exception(error))
            text = f"The worker could not play this prompt: {error!r:.200}\n{details}"
    for conversation in conversations:
        conversation.fail(text)
