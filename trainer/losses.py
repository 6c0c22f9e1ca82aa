"""Advantages and policy losses. A user's own functions, named by import path, have the same signatures.

A loss returns each token's loss. It may also return whether each token was clipped, for `clip_fraction`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.settings import TrainerSettings

Rewards = NDArray[np.float64]
"""One number for each trajectory of a group."""


def centred(rewards: Rewards) -> Rewards:
    """Each reward less its group's mean."""
    # Equal rewards must give exactly 0, and their mean may be off by a rounding error.
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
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
    """What a loss is given for one pass. Each tensor has an entry for every sampled token of whole sequences."""

    # The logprobs under the weights in training, with their gradient.
    logprobs: Tensor
    # The logprobs that the engine recorded as it sampled.
    sampled_logprobs: Tensor
    advantages: Tensor
    # Which sequence of the pass each token is from, counted from 0.
    sequences: Tensor
    settings: TrainerSettings
    # The sampled ids.
    tokens: Tensor
    # The samples' named arrays, each [sampled tokens, ...], with 0 where a sample lacks one.
    arrays: Mapping[str, Tensor]

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.sampled_logprobs).clamp(max=30)


def _clipped(ratio: Tensor, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """PPO's clip, plus `ratio_cap` where the advantage is negative: a stale token's ratio can be huge there."""
    low, high = inputs.settings.clip
    bounded = torch.where(
        inputs.advantages >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, inputs.settings.ratio_cap)
    )
    return -inputs.advantages * bounded, bounded != ratio


def ppo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    return _clipped(inputs.log_ratio.exp(), inputs)


def dppo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """Like PPO, but the bounds are on the change in a token's probability, and not on its ratio.

    With bounds of 0.2, a rare token that has gone from 0.001 to 0.01 keeps its gradient, which PPO would clip.
    """
    low, high = inputs.settings.clip
    moved = inputs.logprobs.detach().exp() - inputs.sampled_logprobs.exp()
    too_far = torch.where(inputs.advantages >= 0, moved > high, moved < -low)
    return -inputs.advantages * inputs.log_ratio.exp().masked_fill(too_far, 0), too_far


def _sum_over_sequence(values: Tensor, inputs: LossInputs) -> Tensor:
    """For each token, the sum of `values` over its sequence. [1, 2, 5] in the sequences [0, 0, 1] gives [3, 3, 5]."""
    # There are never more sequences than tokens. Counting the sequences would mean waiting for the GPU.
    sums = torch.zeros_like(values)
    return sums.index_add(0, inputs.sequences, values)[inputs.sequences]


def gspo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """One ratio for each sequence: the geometric mean of its tokens' ratios.

    The gradient goes through each token's own ratio, so tokens may differ in advantage.
    """
    own = inputs.log_ratio
    mean = _sum_over_sequence(own.detach(), inputs) / _sum_over_sequence(torch.ones_like(own), inputs)
    # The last term is 0, so the value is the sequence's mean and the gradient is the token's own.
    return _clipped((mean + (own - own.detach())).exp(), inputs)


def cispo(inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight on each token's logprob, so a clipped token keeps its gradient."""
    (low, high), ratio = inputs.settings.clip, inputs.log_ratio.detach().exp()
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * inputs.advantages * inputs.logprobs, weight != ratio


def importance_weighted(inputs: LossInputs, *, by_sequence: bool, mask: bool) -> tuple[Tensor, Tensor]:
    """The policy gradient, weighted by each token's ratio or by the product of its sequence's ratios.

    A weight over `importance_high` is cut down to that. With `mask`, a weight over `importance_high` or under
    `importance_low` becomes 0 instead.
    """
    low, high = inputs.settings.importance_low, inputs.settings.importance_high
    log_ratio = inputs.log_ratio.detach()
    ratio = (_sum_over_sequence(log_ratio, inputs) if by_sequence else log_ratio).clamp(max=30).exp()
    outside = (ratio > high) | (mask & (ratio < low))
    return -ratio.masked_fill(outside, 0 if mask else high) * inputs.advantages * inputs.logprobs, outside


def likelihood(inputs: LossInputs) -> Tensor:
    """For supervised training, in which every advantage is 1."""
    return -inputs.advantages * inputs.logprobs


ADVANTAGES = {"grpo": grpo, "centred": centred, "none": no_advantage}
LOSSES = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "dppo": dppo,
    "token_truncate": partial(importance_weighted, by_sequence=False, mask=False),
    "token_mask": partial(importance_weighted, by_sequence=False, mask=True),
    "sequence_truncate": partial(importance_weighted, by_sequence=True, mask=False),
    "sequence_mask": partial(importance_weighted, by_sequence=True, mask=True),
}
