"""The figures of one step. docs/run-folder.md says what each means."""

import logging
import time
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from buffer.client.consumer import Overview
from buffer.messages import Batch, Episode
from buffer.policy import scored_alike, staleness, trained_version
from rollout.sync.probe import coarsest, tolerance
from trainer.figures import figures
from trainer.learner.learner import ForwardStats

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
_ATTEMPTS = ("failed", "rejected", "returned", "expired", "requeued", "dropped", "replaced")


def step_metrics(batch: Batch, updates: list[ForwardStats], *, waited_from: float, began: float) -> Metrics:
    """Call this after the last of the batch's updates.

    `waited_from` is when the previous update ended, and `began` is when this batch's backward pass began. Both are
    from `time.monotonic`.
    """
    now = time.monotonic()
    seconds = {
        "step_seconds": now - waited_from,
        "wait_seconds": began - waited_from,
        "train_seconds": now - began,
    }
    return _batch_metrics(batch) | _mismatch_metrics(batch, updates) | seconds | {"time": time.time()}


def _batch_metrics(batch: Batch) -> Metrics:
    trajectories = [t for group in batch.groups for t in group.trajectories]
    rewards = np.array([t.reward for t in trajectories])
    logprobs = np.concatenate([s.logprobs for t in trajectories for s in t.sequences])
    ages = [staleness(batch.step, group.start_version) for group in batch.groups]
    carried = sum(int((s.versions() > g.start_version).sum()) for g in batch.groups for s in g.sequences)
    prompt_tokens = sum(t.prompt_tokens for t in trajectories)
    cached_tokens = sum(t.cached_tokens for t in trajectories)
    return {
        "reward_std": float(rewards.std()),
        "zero_variance_fraction": fmean(scored_alike(group, None) for group in batch.groups),
        "entropy": -float(logprobs.mean(dtype=np.float64)),
        "reply_tokens_mean": len(logprobs) / sum(t.turns for t in trajectories),
        "staleness_max": max(ages),
        "staleness_mean": float(np.mean(ages)),
        "carried_fraction": carried / len(logprobs),
        "turns_mean": float(np.mean([t.turns for t in trajectories])),
        "env_seconds": float(np.mean([t.env_seconds for t in trajectories])),
        "truncated_fraction": fmean(t.truncated for group in batch.groups for t in group.played),
        "sampled_tokens": len(logprobs),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "cache_hit_rate": cached_tokens / max(prompt_tokens, 1),
        "skipped_prompts": sum(skip.reason != "rested" for skip in batch.skipped),
        "rested_prompts": sum(skip.reason == "rested" for skip in batch.skipped),
    }


def named_metrics(episodes: list[Episode]) -> Metrics:
    """The mean reward, and that of each reward function, metric and task."""
    values: dict[str, list[float]] = defaultdict(list)
    for own in figures(episodes):
        for key, value in own.items():
            values[key].append(value)
    return {key: fmean(values[key]) for key in sorted(values)}


def _mismatch_metrics(batch: Batch, updates: list[ForwardStats]) -> Metrics:
    """The loss, and how the trainer's logprobs compare with the engines'. With no trained token, those are None."""
    stats = ForwardStats.joined(updates, 1 / len(updates))
    metrics: Metrics = {
        "loss": stats.loss,
        # Every line has the key "kl", even in a run that has no such term.
        "kl": None,
        **stats.terms,
        "trained_tokens": sum(len(tree.tokens) for tree in stats.trees),
    }
    if not stats.trees:
        unknown = ("logprob_gap", "logprob_gap_fresh", "clip_fraction", "effective_sample_size")
        return metrics | dict.fromkeys(unknown) | {"logprob_gap_by_age": {}}
    log_ratios = np.concatenate(stats.log_ratios, dtype=np.float64)
    gaps, ratios = np.abs(log_ratios), np.exp(log_ratios - log_ratios.max())
    versions = np.concatenate([sample.sequence.versions() for tree in stats.trees for sample in tree.samples])
    current = trained_version(batch.step)
    ages = current - versions
    starts = np.concatenate([tree.per_token([s.start_version for s in tree.samples]) for tree in stats.trees])
    # Later updates have moved the weights, so only the first one's tokens should match the engine's logprobs.
    first = sum(map(len, updates[0].log_ratios))
    fresh = gaps[:first][starts[:first] == current]
    return metrics | {
        "logprob_gap": float(gaps.mean()),
        "logprob_gap_fresh": float(fresh.mean()) if len(fresh) else None,
        "logprob_gap_by_age": {str(age): float(gaps[ages == age].mean()) for age in np.unique(ages)},
        "clip_fraction": float(np.concatenate(stats.clipped).mean()),
        "effective_sample_size": float(ratios.mean() ** 2 / (ratios**2).mean()),
    }


def warn_of_mismatch(batch: Batch, metrics: Metrics, chosen_tolerance: float | None) -> None:
    """Warn if the trainer's logprobs differ from those of trajectories that began at its own version.

    Older trajectories are not judged, since their KV was computed by older weights and is expected to differ.
    """
    gap = metrics["logprob_gap_fresh"]
    noise = tolerance(coarsest(*(group.dtype for group in batch.groups)), chosen_tolerance)
    if gap is not None and gap > noise:
        log.warning(
            f"Step {batch.step}: trajectories begun at the trainer's current version have logprobs {gap:.2g} from "
            f"its own, and numerical noise is under {noise:g}. An engine has stale KV or the wrong weights."
        )


class WorkerMeter:
    """Turns the workers' running totals into amounts since the last step."""

    def __init__(self, start: Overview) -> None:
        self._last = start

    def since_last(self, now: Overview) -> Metrics:
        last, self._last = self._last, now
        before = {worker.report.name: worker.report for worker in last.workers}
        metrics: Metrics = {"workers": len(now.workers)}
        for name in ("paused_seconds", "proof_seconds", "probe_seconds"):
            metrics[name] = sum(
                getattr(worker.report, name) - getattr(before.get(worker.report.name), name, 0.0)
                for worker in now.workers
            )
        for cause in _ATTEMPTS:
            metrics[f"{cause}_groups"] = max(0, now.counts.get(cause, 0) - last.counts.get(cause, 0))
        return metrics
