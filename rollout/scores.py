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
    floor = min([0.0, *(one.reward for one in played if one.scored)])
    rewarded, unscored = [], []
    for one in played:
        if one.scored:
            rewarded.append(one)
        elif not one.unfinished:
            unscored.append(one)
        elif unfinished_reward is not None:
            rewarded.append(replace(_with_reward(one, unfinished_reward), preset=True))
        else:
            # Its reward so far is 0, unless some of several functions have scored it.
            rewarded.append(_with_reward(one, min(floor, one.reward)))
    return rewarded, unscored


def _with_reward(trajectory: Trajectory, reward: float) -> Trajectory:
    """The last turn gets all of it. Only an environment rewards earlier turns, and its episodes never come here."""
    *earlier, last = trajectory.transitions
    return replace(trajectory, reward=reward, transitions=[*earlier, replace(last, reward=reward)])
