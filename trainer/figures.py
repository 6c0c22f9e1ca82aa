"""What each episode adds to the means of a step or an evaluation. Falling short of a score never raises one."""

from collections import defaultdict

from buffer.messages import Episode

Figures = dict[str, float]


def figures(episodes: list[Episode]) -> list[Figures]:
    """For each episode, its value of each figure that it counts towards.

    One that failed, or that a limit ended, lacks figures that the others have. Leaving it out would make 3 right
    answers in 8 episodes an accuracy of 3 in 5. So it counts with the lowest value that its task has, or with 0 if that
    is lower. One on which the task abstained is left out, as the task asked.
    """
    given = [_given(episode) for episode in episodes]
    lowest: dict[str | None, Figures] = defaultdict(dict)  # by task, and under None for all tasks
    for episode, values in zip(episodes, given, strict=True):
        for task in (episode.task, None) if episode.scored else ():
            lowest[task] |= {key: min(value, lowest[task].get(key, 0.0)) for key, value in values.items()}
    counted = []
    for episode, values in zip(episodes, given, strict=True):
        if falls_short(episode):
            values = {"reward_mean": 0.0} | (lowest.get(episode.task) or lowest[None]) | values
        if not episode.scored and episode.reward is not None:
            values["reward_mean"] = (
                episode.reward if episode.preset else min(values["reward_mean"], episode.reward)
            )
        if "reward_mean" in values:
            values[f"task/{episode.task}/reward_mean"] = values["reward_mean"]
        shares = {
            "unfinished_fraction": episode.finish != "done",
            "unscored_fraction": episode.reward is None,
        }
        counted.append(values | {key: float(share) for key, share in shares.items()})
    return counted


def falls_short(episode: Episode) -> bool:
    return bool(episode.error) or episode.finish != "done"


def _given(episode: Episode) -> Figures:
    return {
        **({"reward_mean": episode.reward} if episode.scored and episode.reward is not None else {}),
        **{f"reward/{name}": value for name, value in episode.rewards.items()},
        **{f"metric/{name}": value for name, value in episode.metrics.items()},
    }
