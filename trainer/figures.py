"""What each episode adds to the means of a step or an evaluation. An episode that fails never raises a mean."""

from collections import defaultdict

from buffer.messages import Episode

Figures = dict[str, float]


def figures(episodes: list[Episode]) -> list[Figures]:
    """For each episode, its value of each figure that it counts towards.

    An episode that failed, or that a limit ended, lacks figures that the others have. If it were left out, 3 right
    answers, 2 wrong ones and 3 failures would show an accuracy of 3 in 5, and not 3 in 8. So such an episode counts
    with the lowest value in its task, or with 0 if that is lower. An episode for which the task gave None is left
    out, as the task asked.
    """
    given = [_given(episode) for episode in episodes]
    # The lowest value of each figure, by task. The key None has the lowest over all tasks.
    lowest: dict[str | None, Figures] = defaultdict(dict)
    for episode, values in zip(episodes, given, strict=True):
        for task in (episode.task, None) if episode.scored else ():
            lowest[task] |= {key: min(value, lowest[task].get(key, 0.0)) for key, value in values.items()}
    counted = []
    for episode, values in zip(episodes, given, strict=True):
        if episode.error or episode.finish != "done":
            values = {"reward_mean": 0.0} | (lowest.get(episode.task) or lowest[None]) | values
        # An unfinished episode that was trained on has a reward from us, and not from the task.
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


def _given(episode: Episode) -> Figures:
    return {
        **({"reward_mean": episode.reward} if episode.scored and episode.reward is not None else {}),
        **{f"reward/{name}": value for name, value in episode.rewards.items()},
        **{f"metric/{name}": value for name, value in episode.metrics.items()},
    }
