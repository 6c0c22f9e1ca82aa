"""Chooses, from a run's settings, what is done to a batch's samples before the loss, and in which order.

Most of these steps annotate samples before they are packed, while the previous batch is training. `Annotator` runs
those. A step that needs a model's forward pass is a `Term` of the objective instead, listed in `load_terms`.
"""

from typing import Any

from anyio.to_thread import run_sync

from buffer.messages import Group
from trainer.algorithms.averaging import weigh_episodes
from trainer.algorithms.episode_credit import credit_episodes
from trainer.algorithms.functions import advantage_function
from trainer.algorithms.objective import Term
from trainer.algorithms.reference import load_reference
from trainer.algorithms.teacher import TeacherServer, load_teacher
from trainer.algorithms.turn_credit import credit_turns
from trainer.distributed.ranks import Ranks
from trainer.losses import LOSSES
from trainer.sample import Sample
from trainer.settings import Config

CREDIT = {"episode": credit_episodes, "turn": credit_turns}


class Annotator:
    """Groups go in, and annotated samples come out."""

    def __init__(self, config: Config, tokenizer: Any = None) -> None:
        """Only a teacher's server needs the `tokenizer`."""
        self._config = config
        self._settings = settings = config.trainer
        self._advantage = advantage_function(settings)
        self._teacher = TeacherServer(config, tokenizer) if config.teacher.url else None
        # Our own losses have no gradient where the advantage is 0. A term, or a user's loss, may have one.
        self._needs_every_sample = settings.kl_coef or config.teacher.is_set or settings.loss not in LOSSES

    async def annotate(self, groups: list[Group]) -> list[Sample]:
        samples = await run_sync(self.from_rewards, groups)
        if self._teacher:
            await self._teacher.annotate(samples)
        return samples

    def from_rewards(self, groups: list[Group]) -> list[Sample]:
        """The samples that can have a gradient, with their advantages and their weights in the loss."""
        episodes = []
        rivals = [(group.start_version, own) for group in groups for own in group.by_role().values()]
        for start_version, trajectories in rivals:
            by_trajectory = [[Sample.of(s, start_version) for s in t.sequences] for t in trajectories]
            CREDIT[self._settings.credit](trajectories, by_trajectory, self._advantage)
            # A masked episode is left out only now, so that it has counted in its group's baseline.
            for trajectory, own in zip(trajectories, by_trajectory, strict=True):
                if not (self._settings.mask_truncated and trajectory.truncated):
                    episodes.append(own)
        weigh_episodes(episodes, self._config)
        samples = [sample for own in episodes for sample in own]
        return [sample for sample in samples if self._needs_every_sample or sample.advantages.any()]


def load_terms(config: Config, ranks: Ranks) -> list[Term]:
    """Every rank calls this, because the terms' models are sharded like the one in training."""
    terms: list[Term] = []
    if config.trainer.kl_coef:
        terms.append(load_reference(config, ranks))
    if config.teacher.is_set:
        terms.append(load_teacher(config, ranks))
    return terms
