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
from rollout.chat.template import Chat
from rollout.engines.base import Sampler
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
        trajectories: dict[int, Trajectory] = {}

        async def play(sample: int) -> None:
            row = msgspec.json.decode(prompt.row)  # each episode may change its own copy
            seed = (self.spec.seed, prompt.ticket, lease.attempt, sample)
            conversation = Conversation(self.engine, self.chat, spec, start, salt, seed)
            trajectories[sample] = conversation.trajectory(await self.tasks.play(row, conversation, lease))
            for name in conversation.log.unusable:
                self.warn(
                    f"The metric {name!r} is not always a finite number under {LARGEST_METRIC:g}. Only those are logged"
                )

        try:
            async with anyio.create_task_group() as episodes:
                for sample in range(samples):
                    episodes.start_soon(play, sample)
        except ExceptionGroup as errors:
            if isinstance(error := first_error(errors), SaltstreamError):
                raise error from None
            # Even a fault of ours, which some reply or row has brought out, costs only this prompt.
            details = "".join(traceback.format_exception(error))
            raise EpisodeError(f"The worker could not play this prompt: {error!r:.200}\n{details}") from None
        return Group(
            ticket=prompt.ticket,
            prompt_id=prompt.prompt_id,
            epoch=prompt.epoch,
            lineage=lease.lineage,
            start_version=lease.start_version,
            salt=salt,
            worker=worker,
            trajectories=[trajectories[sample] for sample in range(samples)],
            dtype=dtype,
            started_at=started_at,
            seconds=time.time() - started_at,
        )

    def preview(self, group: Group) -> str:
        """The end of the first trajectory's prompt, and its first reply."""
        sequence = group.sequences[0]
        tokens, reply = sequence.tokens, sequence.spans[0]
        asked = self.chat.plain_text(tokens[max(0, reply.start - 48) : reply.start].tolist())
        return f"...{asked[-100:]} => {self.chat.plain_text(tokens[reply.start : reply.end][:64].tolist())}"
