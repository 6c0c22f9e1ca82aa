"""Plays the evaluation set through the workers, and sums it up. Its groups never enter the buffer."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from msgspec.structs import replace

from buffer.client.consumer import Consumer
from buffer.client.evaluation import Score
from buffer.episodes import Episode
from buffer.errors import ConfigError, SaltstreamError
from trainer.data.dataset import Dataset
from trainer.settings import TrainerSettings

log = logging.getLogger(__name__)

STDERR = "stderr/"  # before a figure's key, it names that figure's standard error


def is_due(step: int, settings: TrainerSettings) -> bool:
    return step in (0, settings.steps) or (settings.eval_every > 0 and step % settings.eval_every == 0)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_and_error(by_prompt: Collection[list[float]]) -> tuple[float, float | None]:
    """The mean of all values, and its standard error, which a single prompt does not have.

    Samples of one prompt tend to score alike, so the prompts are what counts as independent. If each has as many
    values as the others, this is the standard deviation of the prompts' means over the root of their number.
    """
    sums, counts = np.array([(math.fsum(values), len(values)) for values in by_prompt]).T
    mean, prompts = float(sums.sum() / counts.sum()), len(by_prompt)
    if prompts == 1:
        return mean, None
    return mean, float(
        np.linalg.norm(sums - mean * counts) * math.sqrt(prompts / (prompts - 1)) / counts.sum()
    )


def check_pass_on(pass_on: str | None, names: Collection[str]) -> None:
    """`names` are those of the reward functions that score the evaluation set."""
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
    """One line of eval.jsonl. A prompt whose task failed is counted, and left out of every mean."""
    scored = [score for score in scores if not score.error]
    if not scored:
        raise SaltstreamError(f"Every evaluation prompt failed. The last error was: {scores[-1].error}")
    figures = defaultdict(list)
    for score in scored:
        for key, values in _values(score, pass_reward, pass_on).items():
            figures[key].append(values)
    estimates = {key: mean_and_error(by_prompt) for key, by_prompt in figures.items()}
    return {
        **{key: mean for key, (mean, _) in estimates.items()},
        **{STDERR + key: error for key, (_, error) in estimates.items()},
        "prompts": len(scored),
        "failed_prompts": len(scores) - len(scored),
        "samples_per_prompt": len(scored[0].rewards),
        "versions": sorted({v for score in scored for v in (score.start_version, score.end_version)}),
    }


def _values(score: Score, pass_reward: float, pass_on: str | None) -> dict[str, list[float]]:
    """What one prompt adds to each figure. It adds nothing to that of a reward function which abstained."""
    values = defaultdict(list, reward_mean=score.rewards)
    for episode in score.episodes:
        for name, reward in episode.rewards.items():
            values[f"reward/{name}"].append(reward)
        for name, value in episode.metrics.items():
            values[f"metric/{name}"].append(value)
        values[f"task/{episode.task}/reward_mean"].append(episode.reward)
    if judged := values.get("reward_mean" if pass_on is None else f"reward/{pass_on}"):
        samples, passed = len(score.rewards), sum(reward >= pass_reward - 1e-9 for reward in judged)
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            values[f"pass@{k}"] = [pass_at_k(samples, passed, k)]
    return values


async def evaluate(
    consumer: Consumer, dataset: Dataset, step: int, settings: TrainerSettings, pass_on: str | None = None
) -> tuple[dict[str, Any], list[Episode]]:
    """One line of eval.jsonl, and the episodes behind it."""
    began = time.monotonic()
    scores = [
        replace(
            score,
            episodes=[replace(e, step=step, task=dataset.task_of(score.ticket)) for e in score.episodes],
        )
        for score in await consumer.evaluate(map(dataset.evaluation_prompt, range(len(dataset))))
    ]
    result = {
        "step": step,
        **summary(scores, settings.pass_reward, pass_on),
        "seconds": time.monotonic() - began,
    }
    names = {name for score in scores for episode in score.episodes for name in episode.rewards}
    # After step 0, the reward may be missing only because its prompts failed, which must not end a run.
    if step == 0:
        check_pass_on(pass_on, names)
    elif pass_on is not None and pass_on not in names:
        log.warning(
            f"No episode of this evaluation has the reward in eval.pass_on = {pass_on!r}, so it has no pass@k. "
            f"Their rewards are: {', '.join(sorted(names)) or 'none with a name'}"
        )
    if failed := [score for score in scores if score.error]:
        first, reason = dataset.evaluation_prompt(-1 - failed[0].ticket), failed[0].error.partition("\n")[0]
        log.warning(
            f"{len(failed)} evaluation prompts failed. The first was prompt {first.prompt_id}: {reason}"
        )
    return result, [episode for score in scores for episode in score.episodes]
