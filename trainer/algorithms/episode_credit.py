"""Episode credit: every sampled token gets the advantage of its episode's reward within the group."""

import numpy as np

from buffer.messages import Trajectory
from trainer.algorithms.functions import Advantage
from trainer.sample import Sample


def credit_episodes(
    trajectories: list[Trajectory], samples: list[list[Sample]], advantage: Advantage
) -> None:
    """`trajectories` are those of one group, and `samples[i]` has the sequences of `trajectories[i]`."""
    rewards = np.array([trajectory.reward for trajectory in trajectories], np.float64)
    for own, value in zip(samples, advantage(rewards), strict=True):
        for sample in own:
            sample.advantages[sample.sequence.sampled()] = value
