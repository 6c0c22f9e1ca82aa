"""Evaluation on `data.eval`, through the same workers. Its groups never enter the buffer."""

import math
import time
from collections import Counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from buffer.client.consumer import Consumer
from buffer.client.evaluation import Score
from buffer.episodes import Episode
from buffer.errors import SaltstreamError
from trainer.data.dataset import Dataset
from trainer.settings import TrainerSettings


def is_due(step: int, settings: TrainerSettings) -> bool:
    return step in (0, settings.steps) or (settings.eval_every > 0 and step % settings.eval_every == 0)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summary(scores: list[Score], pass_reward: float) -> dict[str, Any]:
    """One line of eval.jsonl. A prompt whose task failed is counted, and left out of every mean."""
    scored = [score for score in scores if not score.error]
    if not scored:
        raise SaltstreamError(f"Every evaluation prompt failed. The last error was: {scores[-1].error}")
    samples = len(scored[0].rewards)
    passes = [sum(reward >= pass_reward - 1e-9 for reward in score.rewards) for score in scored]
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    versions = Counter(version for score in scored for version in {score.start_version, score.end_version})
    return {
        "reward_mean": float(np.mean([score.rewards for score in scored])),
        **{f"pass@{k}": float(np.mean([pass_at_k(samples, passed, k) for passed in passes])) for k in sizes},
        "prompts": len(scored),
        "failed_prompts": len(scores) - len(scored),
        "samples_per_prompt": samples,
        "versions": sorted(versions),
    }


async def evaluate(
    consumer: Consumer, dataset: Dataset, step: int, settings: TrainerSettings
) -> tuple[dict[str, Any], list[Episode]]:
    """One line of eval.jsonl, and the episodes behind it."""
    began = time.monotonic()
    scores = await consumer.evaluate(map(dataset.evaluation_prompt, range(len(dataset))))
    episodes = [
        replace(episode, step=step, task=dataset.task_of(score.ticket))
        for score in scores
        for episode in score.episodes
    ]
    return {
        "step": step,
        **summary(scores, settings.pass_reward),
        "seconds": time.monotonic() - began,
    }, episodes
