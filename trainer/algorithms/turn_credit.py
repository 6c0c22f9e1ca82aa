"""Turn credit: a turn is judged by the rewards from that turn on, against the same turn of its group's episodes.

An episode that has ended stays in the later turns' baselines, with its last return. So if only the last turn of
each episode is rewarded, every turn gets what episode credit would give it. With the advantage `centred`:

                 rewards    returns    advantages
    episode 1    4          4, (4)      1
    episode 2    1, 1       2,  1      -1, -1.5
"""

import numpy as np

from buffer.messages import Trajectory
from trainer.algorithms.functions import Advantage
from trainer.losses import Rewards
from trainer.sample import Sample


def credit_turns(trajectories: list[Trajectory], samples: list[list[Sample]], advantage: Advantage) -> None:
    """`trajectories` are those of one group, and `samples[i]` has the sequences of `trajectories[i]`."""
    returns = [_returns(trajectory) for trajectory in trajectories]
    most_turns = max(map(len, returns))
    # Both tables are [trajectories, turns].
    padded = np.stack([np.pad(row, (0, most_turns - len(row)), mode="edge") for row in returns])
    advantages = np.stack([advantage(column) for column in padded.T], axis=1)
    for trajectory, own, by_turn in zip(trajectories, samples, advantages, strict=True):
        for turn, value in zip(trajectory.transitions, by_turn, strict=False):
            own[turn.sequence].advantages[turn.start : turn.end] = value
        # A group that the first release stored has no record of its turns, so each episode counts as one turn.
        if not trajectory.transitions:
            for sample in own:
                sample.advantages[sample.sequence.sampled()] = by_turn[0]


def _returns(trajectory: Trajectory) -> Rewards:
    """[turns]: the sum of the rewards from each turn on. A reward that belongs to no turn goes to the last one."""
    rewards = np.array([transition.reward for transition in trajectory.transitions] or [0.0])
    rewards[-1] += trajectory.reward - rewards.cumsum()[-1]
    return rewards[::-1].cumsum()[::-1]
