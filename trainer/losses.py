"""Advantages and the policy loss."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.settings import TrainerSettings


def group_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """GRPO: each reward against its group's mean, in units of the group's standard deviation."""
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)  # exactly, whatever rounding does to the mean
    return np.asarray((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6))


def clipped_loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, settings: TrainerSettings
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped. `sampled` holds the logprobs recorded at sampling.

    PPO's clip leaves the ratio unbounded where the advantage is negative, and stale tokens can
    have very large ones, so it is capped there too.
    """
    ratio = (logprobs - sampled).clamp(max=30).exp()
    bounded = torch.where(
        advantages >= 0,
        ratio.clamp(max=1 + settings.clip_high),
        ratio.clamp(1 - settings.clip_low, settings.ratio_cap),
    )
    return -advantages * bounded, bounded != ratio
