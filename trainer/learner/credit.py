"""Turn credit: a turn is judged by the rewards from that turn on, against the same turn of its group."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from buffer.messages import Trajectory
from trainer.losses import Rewards


def returns(trajectory: Trajectory) -> Rewards:
    """[turns]: the sum of the rewards from each turn on. Any reward that belongs to no turn counts as the last's."""
    rewards = np.array([transition.reward for transition in trajectory.transitions] or [0.0])
    rewards[-1] += trajectory.reward - rewards.cumsum()[-1]
    return rewards[::-1].cumsum()[::-1]


def turn_advantages(trajectories: list[Trajectory], advantage: Callable[[Rewards], Rewards]) -> list[Rewards]:
    """[turns] for each trajectory. One that has ended stays in later baselines, with its last turn's return.

    So if only the last turn of each episode is rewarded, every turn gets what episode credit would give it.
    """
    own = [returns(trajectory) for trajectory in trajectories]
    most = max(map(len, own))
    table = np.stack([np.pad(row, (0, most - len(row)), mode="edge") for row in own])  # [trajectories, turns]
    advantages = np.stack([advantage(turn) for turn in table.T], axis=1)
    return [row[: len(turns)] for row, turns in zip(advantages, own, strict=True)]


def by_token(trajectory: Trajectory, sequence: int, advantages: Rewards) -> NDArray[np.float32]:
    """[sampled tokens] of one of its sequences, from `advantages`, [turns]."""
    if not trajectory.transitions:  # the first release recorded no turns
        return np.full(len(trajectory.sequences[sequence].logprobs), advantages[0], np.float32)
    lengths = [(turn.end - turn.start) * (turn.sequence == sequence) for turn in trajectory.transitions]
    return np.repeat(advantages.astype(np.float32), lengths)
