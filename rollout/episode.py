"""The episode loop: tokens in, tokens out, and one salt from first turn to last."""

import hashlib
import math
import time
from array import array
from dataclasses import dataclass
from typing import Literal

import anyio
import msgspec
import numpy as np

from buffer.errors import first_error
from buffer.messages import Group, Lease, Span, TokenSequence, Trajectory
from rollout.chat import Chat
from rollout.engines.base import Completion, Engine, Request
from rollout.environment import Task
from rollout.errors import BadSample, EpisodeError
from rollout.salt import Label, salt_for
from rollout.settings import WorkerSpec


class Transcript:
    """The tokens of an episode so far, and which of them were sampled by which version."""

    def __init__(self, start: Label) -> None:
        self.tokens = array("i")
        self.prompt_tokens = self.cached_tokens = 0
        self._start = start
        self._logprobs = array("f")
        self._spans: list[Span] = []

    def add_reply(self, reply: Completion) -> None:
        if not 0 < len(reply.tokens) == len(reply.logprobs) == sum(count for _, count in reply.labels):
            raise BadSample("The engine's reply lacks a logprob or a version for some token")
        if not math.isfinite(sum(reply.logprobs)):
            raise BadSample("The engine gave a logprob that is not a finite number")
        end = len(self.tokens)
        for text, count in reply.labels:
            label = Label.parse(text)
            if label is None or not label.continues(self._start):
                raise BadSample(
                    f"The engine answered with weights {text!r} for a group begun at {self._start}"
                )
            self._spans.append(Span(end, end := end + count, label.version))
        self.prompt_tokens += len(self.tokens)
        self.cached_tokens += reply.cached_tokens
        self.tokens.extend(reply.tokens)
        self._logprobs.extend(reply.logprobs)

    def sequence(self) -> TokenSequence:
        return TokenSequence(
            np.asarray(self.tokens, np.int32), np.asarray(self._logprobs, np.float32), self._spans
        )


@dataclass(frozen=True)
class Episodes:
    """Plays a run's episodes on one engine."""

    run_id: str
    spec: WorkerSpec
    chat: Chat
    task: Task
    engine: Engine

    async def play_group(self, lease: Lease, worker: str, dtype: str) -> Group:
        """If one episode fails, the others are cancelled and its error is raised."""
        salt = salt_for(self.spec.run_name, lease) if self.spec.generator.use_cache_salt else None
        trajectories: dict[int, Trajectory] = {}
        started_at = time.time()

        async def play(sample: int) -> None:
            trajectories[sample] = await self._play(lease, salt, sample)

        try:
            async with anyio.create_task_group() as episodes:
                for sample in range(self.spec.generator.n_samples_per_prompt):
                    episodes.start_soon(play, sample)
        except ExceptionGroup as errors:
            raise first_error(errors) from None
        return Group(
            ticket=lease.prompt.ticket,
            prompt_id=lease.prompt.prompt_id,
            epoch=lease.prompt.epoch,
            lineage=lease.lineage,
            start_version=lease.start_version,
            salt=salt,
            worker=worker,
            trajectories=[trajectories[sample] for sample in sorted(trajectories)],
            dtype=dtype,
            started_at=started_at,
            seconds=time.time() - started_at,
        )

    async def _play(self, lease: Lease, salt: str | None, sample: int) -> Trajectory:
        settings, limit = self.spec.generator, self.spec.max_context_tokens
        transcript = Transcript(Label(self.run_id, lease.lineage, lease.start_version))
        finish: Literal["done", "max_turns", "length"]
        reward, turns, cut_turns = 0.0, 0, 0
        async with self.task.open(msgspec.json.decode(lease.prompt.row), lease.id) as environment:
            context = self.chat.opening(await environment.reset())
            if len(context) >= limit:
                raise EpisodeError(
                    f"The prompt has {len(context)} tokens, and generator.max_context_tokens is {limit}"
                )
            while True:
                transcript.tokens.extend(context)
                request = Request(
                    tokens=transcript.tokens.tolist(),
                    max_tokens=min(settings.max_new_tokens, limit - len(transcript.tokens)),
                    temperature=settings.temperature,
                    stop_tokens=self.chat.stop_tokens,
                    salt=salt,
                    seed=_seed(self.spec.seed, lease.prompt.ticket, lease.attempt, sample, turns),
                )
                reply = await self.engine.generate(request)
                transcript.add_reply(reply)
                turns += 1
                cut_turns += reply.tokens[-1] not in self.chat.stop_tokens
                step = await environment.step(self.chat.reply_text(reply.tokens))
                reward += step.reward
                if step.done or turns == settings.max_turns:
                    finish = "done" if step.done else "max_turns"
                    break
                context = self.chat.bridge(reply.tokens, step.observations)
                if len(transcript.tokens) + len(context) >= limit:
                    finish = "length"
                    break
        return Trajectory(
            sequences=[transcript.sequence()],
            reward=reward,
            finish=finish,
            turns=turns,
            cut_turns=cut_turns,
            prompt_tokens=transcript.prompt_tokens,
            cached_tokens=transcript.cached_tokens,
        )

    def preview(self, group: Group) -> str:
        """The end of the first trajectory's prompt, and its first reply."""
        sequence = group.sequences[0]
        tokens, reply = sequence.tokens, sequence.spans[0]
        asked = self.chat.plain_text(tokens[max(0, reply.start - 48) : reply.start].tolist())
        return f"...{asked[-100:]} => {self.chat.plain_text(tokens[reply.start : reply.end][:64].tolist())}"


def _seed(*parts: int) -> int:
    """The same draw for the same turn of the same sample, whichever worker plays it."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
