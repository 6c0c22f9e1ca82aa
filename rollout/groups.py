"""Turns a lease into a group. The task's player plays the episodes, while this salts requests and checks replies."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buffer.messages import Group, Lease, Prompt, Trajectory
from rollout.chat.image_files import preview
from rollout.engines.base import Completion, Request, Sampler
from rollout.engines.dictated import Dictated
from rollout.errors import BadSample, EpisodeError
from rollout.salt import WeightVersion, salt_for
from rollout.scores import settle
from rollout.settings import WorkerSpec
from rollout.tasks.boundary import Callbacks, Job, Player
from rollout.tasks.outages import OutageWatch, pause, persist
from rollout.tasks.players import play_all, trial

log = logging.getLogger(__name__)

NO_SCORE = "The task gave no episode of this prompt a score. A reward must be a number, not None"


async def _log(text: str) -> None:
    log.warning(text)


@dataclass(frozen=True)
class GroupMaker:
    run_id: str
    spec: WorkerSpec
    player: Player
    engine: Sampler
    tell_of_outage: Callable[[str], Awaitable[None]] = _log
    _watches: dict[str, OutageWatch] = field(default_factory=dict)  # by the rows' `env_class`

    async def make(self, lease: Lease, worker: str, dtype: str) -> Group:
        """A failure of the task costs only its episode.

        If no episode of a training prompt is left, this raises EpisodeError, and the prompt is tried again with new
        replies. An evaluation's group is returned as it is, since a second draw would raise its figures.
        """
        prompt, started_at = lease.prompt, time.time()
        salt = (
            salt_for(self.spec.run_name, self._start(lease)) if self.spec.generator.use_cache_salt else None
        )
        route = str(msgspec.json.decode(prompt.row).get("env_class"))
        watch = self._watches.setdefault(route, OutageWatch(self.spec.env.outage_s, self.tell_of_outage))

        async def wait_out_outage(error: str) -> bool:
            return await watch.wait_out(partial(self._replay, lease), error)

        files: dict[str, bytes] = {}
        played = await self._play(lease, salt, wait_out_outage, files)
        rewarded, unscored = settle(played, self.spec.env.unfinished_reward)
        if (_failure(played) or not rewarded) and not prompt.is_evaluation:
            if lease.attempt < self.spec.env.retries:
                await pause(lease.attempt)
            raise EpisodeError(_failure(played) or NO_SCORE)
        images = {span.name: files[span.name] for one in played for s in one.sequences for span in s.images}
        if (
            prompt.is_evaluation and images
        ):  # they are only for people, and the trainer holds them all until its end
            images = await run_sync(lambda: {name: preview(file) for name, file in images.items()})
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
            images=images,
            dtype=dtype,
            started_at=started_at,
            seconds=time.time() - started_at,
        )
        watch.note(prompt, group)
        return group

    async def _play(
        self,
        lease: Lease,
        salt: str | None,
        wait_out_outage: Callable[[str], Awaitable[bool]],
        files: dict[str, bytes],
    ) -> list[Trajectory]:
        """If the whole group fails because its task is down, it is played again once the task is back.

        The file of each image that the model is shown is added to `files`.
        """
        job, start = self._job(lease, lease.prompt), self._start(lease)
        engines: list[Sampler] = [self.engine] * job.episodes
        played: list[Trajectory] = []

        async def generate(episode: int, request: Request) -> Completion:
            files.update(request.images.files if request.images else {})
            completion = await engines[episode].generate(replace(request, salt=salt))
            _check(request, completion, start)
            return completion

        async def attempt() -> None:
            # After an outage, an evaluation is given the replies that it already had, and only then new ones. Training
            # needs real logprobs, so it asks the engine again with the same seeds.
            if played and lease.prompt.is_evaluation:
                engines[:] = [Dictated(_replies(one), str(start), then=self.engine) for one in played]
            played[:] = await play_all(self.player, job, Callbacks(generate, wait_out_outage))
            if failure := _failure(played):
                raise EpisodeError(failure)

        with suppress(EpisodeError):
            await persist(attempt, on=EpisodeError, retries=0, wait_out_outage=wait_out_outage)
        return played

    async def _replay(self, lease: Lease, prompt: Prompt, group: Group) -> bool:
        """Whether the task can still play the best episode of an earlier `group`. `lease` is the one that failed."""
        best_first = sorted(group.trajectories, key=lambda one: (one.scored, one.reward), reverse=True)
        engines = [Dictated(_replies(one), str(self._start(lease))) for one in best_first]
        best, *_ = await trial(self.player, self._job(lease, prompt), engines)
        return not best.error

    def _job(self, lease: Lease, prompt: Prompt) -> Job:
        spec = self.spec
        samples, temperature = spec.generator.n_samples_per_prompt, spec.generator.temperature
        if prompt.is_evaluation:
            samples = spec.generator.eval_samples or samples
            temperature = temperature if spec.eval.temperature is None else spec.eval.temperature
        return Job(
            group=lease.id,
            row=prompt.row,
            images=prompt.images,
            episodes=samples,
            temperature=temperature,
            seed=(spec.seed, prompt.ticket, lease.attempt),
            version=lease.start_version,
            interruptions=lease.interruptions,
        )

    def _start(self, lease: Lease) -> WeightVersion:
        return WeightVersion(self.run_id, lease.lineage, lease.start_version)


def _check(request: Request, reply: Completion, start: WeightVersion) -> None:
    """Raises BadSample unless the reply can be trained on, in a group that began at `start`."""
    if not 0 < len(reply.tokens) == len(reply.logprobs) == sum(count for _, count in reply.versions):
        raise BadSample("The engine's reply lacks a logprob or a version for some token")
    if not math.isfinite(sum(reply.logprobs)):
        raise BadSample("The engine gave a logprob that is not a finite number")
    if len(reply.kept) != (len(reply.tokens) if request.top_k else 0):
        raise BadSample("The engine's reply does not say what each token was drawn from")
    for text, _ in reply.versions:
        version = WeightVersion.parse(text)
        if version is None or not version.continues(start):
            raise BadSample(f"The engine answered with weights {text!r} for a group begun at {start}")


def _failure(played: list[Trajectory]) -> str:
    """The first error, if some episode failed and none has a score."""
    return "" if any(one.scored for one in played) else next((one.error for one in played if one.error), "")


def _replies(played: Trajectory) -> list[list[int]]:
    return [
        played.sequences[turn.sequence].tokens[turn.start : turn.end].tolist() for turn in played.transitions
    ]
