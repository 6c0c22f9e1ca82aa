"""Plays the evaluation set through the workers, and sums it up. Its groups never enter the buffer."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buffer.client.consumer import Consumer
from buffer.client.evaluation import Score
from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Episode, in_run
from trainer.data.dataset import Dataset
from trainer.episode_view import with_previews
from trainer.figures import figures
from trainer.settings import TrainerSettings

log = logging.getLogger(__name__)

# The standard error of "pass@1" has the key "stderr/pass@1".
STDERR = "stderr/"


def is_due(step: int, settings: TrainerSettings) -> bool:
    return step in (0, settings.steps) or (settings.eval_every > 0 and step % settings.eval_every == 0)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_and_error(by_prompt: Collection[list[float]]) -> tuple[float, float | None]:
    """The mean of all values, and its standard error. The error is None if there is only one prompt.

    Samples of one prompt tend to score alike, so only the prompts count as independent. If all have equally many
    values, the error is the standard deviation of the prompts' means, divided by the root of their number.
    """
    sums, counts = np.array([(math.fsum(values), len(values)) for values in by_prompt]).T
    mean, prompts = float(sums.sum() / counts.sum()), len(by_prompt)
    if prompts == 1:
        return mean, None
    return mean, float(
        np.linalg.norm(sums - mean * counts) * math.sqrt(prompts / (prompts - 1)) / counts.sum()
    )


def check_pass_on(pass_on: str | None, names: Collection[str]) -> None:
    """Refuse an `eval.pass_on` that is not in `names`, the reward functions that score the evaluation set."""
    if pass_on is not None and pass_on not in names:
        advice = (
            f"Choose from {', '.join(sorted(names))}, or leave"
            if names
            else "It has no named rewards, so leave"
        )
        raise ConfigError(
            f"eval.pass_on = {pass_on!r} names no reward of the evaluation set. {advice} it out to follow the total."
        )


def summary(scores: list[Score], pass_reward: float, pass_on: str | None = None) -> dict[str, Any]:
    """One line of eval.jsonl. Every prompt counts, and an episode that has no score has not passed."""
    episodes = [episode for score in scores for episode in score.episodes]
    if all(episode.reward is None for episode in episodes):
        why = next(
            (f"The last error was: {e.error}" for e in reversed(episodes) if e.error), "The task gave None."
        )
        raise SaltstreamError(f"Every evaluation prompt failed. {why}")
    counted = iter(figures(episodes))
    followed = _followed(episodes, pass_on)
    by_prompt = defaultdict(list)
    for score in scores:
        values = defaultdict(list)
        for episode in score.episodes:
            for key, value in (next(counted) | {"truncated_fraction": float(episode.truncated)}).items():
                values[key].append(value)
        for suffix, name in followed[score.episodes[0].task].items():
            # If a reward gave None for all of a prompt's episodes, that prompt is left out of the reward's pass@k.
            if (f"reward/{name}" if name else "reward_mean") not in values:
                continue
            samples, passed = len(score.episodes), sum(_passes(e, name, pass_reward) for e in score.episodes)
            for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
                values[f"pass@{k}{suffix}"] = [pass_at_k(samples, passed, k)]
        for key, own in values.items():
            by_prompt[key].append(own)
    estimates = {key: mean_and_error(values) for key, values in by_prompt.items()}
    played = [score for score in scores if not score.error]
    return {
        **{key: mean for key, (mean, _) in estimates.items()},
        **{STDERR + key: error for key, (_, error) in estimates.items()},
        "prompts": len(scores),
        "failed_prompts": sum(all(episode.error for episode in score.episodes) for score in scores),
        "samples_per_prompt": len(played[0].episodes),
        "versions": sorted({v for score in played for v in (score.start_version, score.end_version)}),
    }


def _followed(episodes: list[Episode], pass_on: str | None) -> dict[str, dict[str, str | None]]:
    """For each task, the rewards that its pass@k follows, by the ending of the figure's key. None is the total.

    The total of several rewards could reach the pass mark through a bonus for format, with a wrong answer. So each
    reward then gets a figure of its own: {"maths": {"/correct": "correct", "/format": "format"}}. With a single
    reward, the result is {"maths": {"": None}}.
    """
    names: dict[str, set[str]] = {episode.task: set() for episode in episodes}
    for episode in episodes:
        names[episode.task].update(episode.rewards)
    if pass_on or all(len(own) <= 1 for own in names.values()):
        return {task: {"": pass_on} for task in names}
    # If a task failed on every episode, we do not know its rewards' names. It then counts as a failure in every
    # figure, since leaving it out would raise them.
    for task in names.keys() - {episode.task for episode in episodes if episode.scored}:
        names[task] = set().union(*names.values())
    return {
        task: {f"/{name}": name for name in sorted(own)} or {f"/{task}": None} for task, own in names.items()
    }


def _passes(episode: Episode, name: str | None, pass_reward: float) -> bool:
    reward = episode.rewards.get(name) if name else episode.reward if episode.scored else None
    return reward is not None and reward >= pass_reward - 1e-9


def _with_episodes(score: Score, samples: int, step: int, dataset: Dataset) -> Score:
    """Fill in the episodes' step, task and row. A prompt that no worker could play gets `samples` failed episodes."""
    prompt = dataset.prompt_at(score.ticket)
    lost = Episode(
        step=step,
        prompt_id=prompt.prompt_id,
        task=prompt.task,
        messages=[],
        reward=None,
        rewards={},
        turn_rewards=[],
        metrics={},
        finish="done",
        scored=False,
        error=score.error,
    )
    episodes = score.episodes or [replace(lost, sample=sample) for sample in range(samples)]
    episodes = with_previews(in_run(episodes, step, prompt), prompt.images | score.images)
    return replace(score, episodes=episodes, images={})


async def evaluate(
    consumer: Consumer, dataset: Dataset, step: int, settings: TrainerSettings, pass_on: str | None = None
) -> tuple[dict[str, Any], list[Episode]]:
    """One line of eval.jsonl, and the episodes behind it."""
    began = time.monotonic()
    scores = await consumer.evaluate(map(dataset.evaluation_prompt, range(len(dataset))))
    samples = max(1, *(len(score.episodes) for score in scores))
    scores = await run_sync(lambda: [_with_episodes(score, samples, step, dataset) for score in scores])
    episodes = [episode for score in scores for episode in score.episodes]
    result = {
        "step": step,
        **summary(scores, settings.pass_reward, pass_on),
        "seconds": time.monotonic() - began,
    }
    names = {name for episode in episodes for name in episode.rewards}
    # After step 0, the reward may be missing only because its prompts failed, which must not end a run.
    if step == 0:
        check_pass_on(pass_on, names)
    elif pass_on is not None and pass_on not in names:
        log.warning(
            f"No episode of this evaluation has the reward in eval.pass_on = {pass_on!r}, so it has no pass@k. "
            f"Their rewards are: {', '.join(sorted(names)) or 'none with a name'}"
        )
    if failed := [episode for episode in episodes if episode.error]:
        reason = failed[0].error.partition("\n")[0]
        log.warning(
            f"The task failed on {len(failed)} episodes of the evaluation, which have not passed. The first was of "
            f"prompt {failed[0].prompt_id}: {reason}"
        )
    return result, episodes
