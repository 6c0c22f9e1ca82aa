"""Plays the episodes of one group, all on one engine and under one salt."""

import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import anyio
import msgspec
from msgspec.structs import replace

from buffer.errors import SaltstreamError, first_error
from buffer.messages import Group, Lease, Trajectory
from rollout.chat.conversation import Conversation
from rollout.chat.messages import as_reward
from rollout.chat.template import Chat
from rollout.engines.base import Sampler
from rollout.envs.adapters.rewards import require_a_reward
from rollout.envs.base import Environment, judging, play_episode, record
from rollout.envs.registry import TaskPlayer
from rollout.envs.step import LARGEST_METRIC
from rollout.errors import EpisodeError
from rollout.salt import WeightVersion, salt_for
from rollout.settings import WorkerSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Episodes:
    run_id: str
    spec: WorkerSpec
    chat: Chat
    tasks: TaskPlayer
    engine: Sampler
    warn: Callable[[str], None] = log.warning

    async def play_group(self, lease: Lease, worker: str, dtype: str) -> Group:
        """If one episode fails, the others are cancelled and its error is raised."""
        settings, prompt, started_at = self.spec.generator, lease.prompt, time.time()
        start = WeightVersion(self.run_id, lease.lineage, lease.start_version)
        salt = salt_for(self.spec.run_name, start) if settings.use_cache_salt else None
        samples = (prompt.is_evaluation and settings.eval_samples) or settings.n_samples_per_prompt
        spec = self.spec
        if prompt.is_evaluation and spec.eval.temperature is not None:
            spec = replace(spec, generator=replace(settings, temperature=spec.eval.temperature))
        conversations = [
            Conversation(
                self.engine, self.chat, spec, start, salt, (spec.seed, prompt.ticket, lease.attempt, sample)
            )
            for sample in range(samples)
        ]
        try:
            trajectories = await self._play(lease, conversations)
        except Exception as errors:
            if isinstance(error := first_error(errors), SaltstreamError):
                raise error from None
            # Even a fault of ours, which some reply or row has brought out, costs only this prompt.
            details = "".join(traceback.format_exception(error))
            raise EpisodeError(f"The worker could not play this prompt: {error!r:.200}\n{details}") from None
        for name in {name for conversation in conversations for name in conversation.log.unusable}:
            self.warn(
                f"The metric {name!r} is not always a finite number under {LARGEST_METRIC:g}. Only those are logged"
            )
        return Group(
            ticket=prompt.ticket,
            prompt_id=prompt.prompt_id,
            epoch=prompt.epoch,
            lineage=lease.lineage,
            start_version=lease.start_version,
            salt=salt,
            worker=worker,
            trajectories=trajectories,
            dtype=dtype,
            started_at=started_at,
            seconds=time.time() - started_at,
        )

    async def _play(self, lease: Lease, conversations: list[Conversation]) -> list[Trajectory]:
        played: dict[Conversation, Trajectory] = {}

        async def environment() -> Environment:
            row = msgspec.json.decode(lease.prompt.row)  # each may change its own copy
            return await self.tasks.environment(row, lease, self.spec.generator.max_turns)

        async def play(conversation: Conversation) -> None:
            played[conversation] = conversation.trajectory(
                await play_episode(await environment(), conversation)
            )

        judge = await environment()
        async with judging(judge):
            async with anyio.create_task_group() as episodes:
                for conversation in conversations:
                    episodes.start_soon(play, conversation)
            if judge.scores_groups:
                await self._add_group_rewards(judge, conversations, played)
        return [played[conversation] for conversation in conversations]

    async def _add_group_rewards(
        self, judge: Environment, conversations: list[Conversation], played: dict[Conversation, Trajectory]
    ) -> None:
        """An episode that a limit ended has no answer to score."""
        answers = {one: one.answer for one in conversations if one.answer}
        if not answers:
            return
        began = time.monotonic()
        scores = await judge.score_group(list(answers.values()))
        seconds = time.monotonic() - began
        for warning in scores.warnings:
            self.warn(warning)
        for conversation, step in zip(answers, scores.steps, strict=True):
            before = played[conversation]
            trajectory = conversation.trajectory(as_reward(before.reward + record(step, conversation)))
            require_a_reward(trajectory.rewards)
            played[conversation] = replace(trajectory, env_seconds=before.env_seconds + seconds)

    def preview(self, group: Group) -> str:
        """The end of the first trajectory's prompt, and its first reply."""
        sequence = group.sequences[0]
        tokens, reply = sequence.tokens, sequence.spans[0]
        asked = self.chat.plain_text(tokens[max(0, reply.start - 48) : reply.start].tolist())
        return f"...{asked[-100:]} => {self.chat.plain_text(tokens[reply.start : reply.end][:64].tolist())}"
