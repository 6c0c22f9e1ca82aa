"""Advantages and policy losses. A user's own, named by import path, have the same signatures.

A loss returns each token's loss, and perhaps also whether it was clipped.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.settings import TrainerSettings

Rewards = NDArray[np.float64]  # [trajectories of one group]


def centred(rewards: Rewards) -> Rewards:
    """Each reward less its group's mean."""
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)  # exactly, whatever rounding does to the mean
    return np.asarray(rewards - rewards.mean())


def grpo(rewards: Rewards) -> Rewards:
    """Each reward less its group's mean, in units of the group's standard deviation."""
    spread = rewards.std(ddof=1) if len(rewards) > 1 else 0.0
    return np.asarray(centred(rewards) / (spread + 1e-6))


def no_advantage(rewards: Rewards) -> Rewards:
    """Rewards are only logged, and the model learns from its teacher alone."""
    return np.zeros_like(rewards)


@dataclass(frozen=True)
class LossInputs:
    """Each tensor is [sampled tokens], and holds whole sequences."""

    logprobs: Tensor  # of the weights in training, with gradient
    sampled_logprobs: Tensor  # as the engine recorded them
    advantages: Tensor
    sequences: Tensor  # which sequence each token is from, counted from 0
    settings: TrainerSettings
    tokens: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))  # the sampled ids
    arrays: Mapping[str, Tensor] = field(default_factory=dict)  # `TokenSequence.arrays`, with 0 where absent

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.sampled_logprobs).clamp(max=30)


def _clipped(ratio: Tensor, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """PPO's clip, plus `ratio_cap` where the advantage is negative: a stale token's ratio can be huge there."""
    settings = inputs.settings
    bounded = torch.where(
        inputs.advantages >= 0,
        ratio.clamp(max=1 + settings.clip_high),
        ratio.clamp(1 - settings.clip_low, settings.ratio_cap),
    )
    return -inputs.advantages * bounded, bounded != ratio


def ppo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    return _clipped(inputs.log_ratio.exp(), inputs)


def _sum_over_sequence(values: Tensor, inputs: LossInputs) -> Tensor:
    """For each token, the sum of `values` over its sequence."""
    sums = torch.zeros_like(values)  # one entry a token is enough, and needs no count from the GPU
    return sums.index_add(0, inputs.sequences, values)[inputs.sequences]


def gspo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """One ratio for each sequence: the geometric mean of its tokens' ratios.

    The gradient goes through each token's own ratio, so tokens may differ in advantage.
    """
    own = inputs.log_ratio
    mean = _sum_over_sequence(own.detach(), inputs) / _sum_over_sequence(torch.ones_like(own), inputs)
    return _clipped((mean + (own - own.detach())).exp(), inputs)


def cispo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """The clipped ratio only weighs each token, so none loses its gradient."""
    ratio = inputs.log_ratio.detach().exp()
    weight = ratio.clamp(1 - inputs.settings.clip_low, 1 + inputs.settings.clip_high)
    return -weight * inputs.advantages * inputs.logprobs, weight != ratio


def importance_weighted(inputs: LossInputs, *, by_sequence: bool, mask: bool) -> tuple[Tensor, Tensor]:
    """The policy gradient, weighted by each token's ratio or by the product of its sequence's.

    A weight is cut down to `importance_high`. With `mask` it is 0 instead, there and under `importance_low`.
    """
    low, high = inputs.settings.importance_low, inputs.settings.importance_high
    log_ratio = inputs.log_ratio.detach()
    ratio = (_sum_over_sequence(log_ratio, inputs) if by_sequence else log_ratio).clamp(max=30).exp()
    outside = (ratio > high) | (mask & (ratio < low))
    return -ratio.masked_fill(outside, 0 if mask else high) * inputs.advantages * inputs.logprobs, outside


def kl_to_reference(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The estimate r - log r - 1, with r the reference's probability over ours. It is never negative."""
    log_ratio = (reference - logprobs).clamp(max=30)
    return log_ratio.exp() - log_ratio - 1


def learning_rate(step: int, settings: TrainerSettings) -> float:
    """The rate of `step`, counted from 1. A falling one would reach 0 a step after the last, so none is wasted."""
    peak = max(settings.warmup_steps, 1)
    if step <= peak or settings.lr_schedule == "constant":
        return settings.lr * min(1.0, step / peak)
    done = (step - peak) / (max(settings.steps, step) + 1 - peak)
    return settings.lr * (
        1 - done if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    )


ADVANTAGES = {"grpo": grpo, "centred": centred, "none": no_advantage}
LOSSES = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "token_truncate": partial(importance_weighted, by_sequence=False, mask=False),
    "token_mask": partial(importance_weighted, by_sequence=False, mask=True),
    "sequence_truncate": partial(importance_weighted, by_sequence=True, mask=False),
    "sequence_mask": partial(importance_weighted, by_sequence=True, mask=True),
}
