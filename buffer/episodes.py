"""An episode as people read it: messages and rewards, without tokens."""

import math
from typing import Any

from msgspec import Struct

from buffer.messages import Group


class Episode(Struct, frozen=True, kw_only=True):
    step: int  # that trained on it, or after which it was evaluated
    prompt_id: str
    task: str  # the name of the prompt's source or route
    messages: list[dict[str, Any]]
    reward: float | None  # None: it has no score, and was not trained on
    rewards: dict[str, float]  # unweighted, by function. A function that abstained is absent
    turn_rewards: list[float]  # one for each reply. They add up to `reward`
    metrics: dict[str, float]
    finish: str
    sample: int = 0  # its place in its group
    scored: bool = True  # False also if a limit ended it, and `reward` is not the task's
    preset: bool = False  # `reward` is `env.unfinished_reward`
    error: str = ""  # why the task failed on it
    truncated: bool = False  # it ran out of tokens

    @property
    def rank(self) -> float:
        """For sorting from the worst to the best. One with no score comes first."""
        return -math.inf if self.reward is None else self.reward


def episodes_of(group: Group, step: int = 0, task: str = "") -> list[Episode]:
    return [
        Episode(
            step=step,
            prompt_id=group.prompt_id,
            task=task,
            messages=trajectory.messages,
            reward=trajectory.reward if sample < len(group.trajectories) else None,
            rewards=trajectory.rewards,
            turn_rewards=[transition.reward for transition in trajectory.transitions],
            metrics=trajectory.metrics,
            finish=trajectory.finish,
            sample=sample,
            scored=trajectory.scored,
            preset=trajectory.preset,
            error=trajectory.error,
            truncated=trajectory.truncated,
        )
        for sample, trajectory in enumerate(group.played)
    ]
