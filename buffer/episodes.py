"""An episode as people read it: messages and rewards, without tokens."""

from typing import Any

from msgspec import Struct

from buffer.messages import Group


class Episode(Struct, frozen=True, kw_only=True):
    step: int  # that trained on it, or after which it was evaluated
    prompt_id: str
    task: str  # the name of the prompt's source or route
    messages: list[dict[str, Any]]
    reward: float
    rewards: dict[str, float]  # unweighted, by function. A function that abstained is absent
    turn_rewards: list[float]  # one for each reply. They add up to `reward`
    metrics: dict[str, float]
    finish: str
    sample: int = 0  # its place in its group


def episodes_of(group: Group, step: int = 0, task: str = "") -> list[Episode]:
    return [
        Episode(
            step=step,
            prompt_id=group.prompt_id,
            task=task,
            messages=trajectory.messages,
            reward=trajectory.reward,
            rewards=trajectory.rewards,
            turn_rewards=[transition.reward for transition in trajectory.transitions],
            metrics=trajectory.metrics,
            finish=trajectory.finish,
            sample=sample,
        )
        for sample, trajectory in enumerate(group.trajectories)
    ]
