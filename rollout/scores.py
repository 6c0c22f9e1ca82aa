"""Decides which of a group's episodes are trained on, and with what reward where the task gave none."""

from msgspec.structs import replace

from buffer.messages import Trajectory


def settle(
    played: list[Trajectory], unfinished_reward: float | None
) -> tuple[list[Trajectory], list[Trajectory]]:
    """The trajectories that have a reward, and those that have none.

    An episode that a limit ended must not come out ahead for it. If the others scored 1 and -1, it gets -1. If they
    all scored 1, it gets 0. One that failed, or on which the task abstained, may have been good or bad, so it is
    not trained on.
    """
    scored = [one for one in played if one.scored]
    floor = min([0.0, *(one.reward for one in scored)])
    rewarded, unscored = [], []
    for one in played:
        if one.scored:
            rewarded.append(one)
        elif not one.unfinished:
            unscored.append(one)
        else:
            # Its reward so far is 0, unless a part of it has been scored.
            reward = min(floor, one.reward) if unfinished_reward is None else unfinished_reward
            roles = _unfinished_roles(one, scored, unfinished_reward)
            rewarded.append(
                replace(_with_reward(one, reward), preset=unfinished_reward is not None, roles=roles)
            )
    return rewarded, unscored


def _unfinished_roles(
    one: Trajectory, scored: list[Trajectory], preset: float | None
) -> dict[str, float | None]:
    """Each role gets its own floor. Any name may be a judge's, so it is trained only if a scored episode trains it."""
    if len(one.role_rewards) <= 1 and not any(other.roles for other in scored):
        return {}

    def reward(role: str) -> float | None:
        given = [value for other in scored if (value := other.role_rewards.get(role)) is not None]
        return None if not given else min(0.0, *given) if preset is None else preset

    return {role: reward(role) for role in one.role_rewards}


def _with_reward(trajectory: Trajectory, reward: float) -> Trajectory:
    """The last turn gets what the earlier ones have not. It is never rewarded with a refund of their penalties."""
    *earlier, last = trajectory.transitions
    if reward > trajectory.reward:
        earlier = [replace(turn, reward=0.0) for turn in earlier]
    last = replace(last, reward=reward - sum(turn.reward for turn in earlier))
    return replace(trajectory, reward=reward, transitions=[*earlier, last])
