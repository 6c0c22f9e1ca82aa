"""Finds the functions that `trainer.advantage` and `trainer.loss` name, and checks what they return."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from buffer.errors import ConfigError, SaltstreamError
from rollout.tasks.loading import load_object
from rollout.tasks.tracebacks import format_error
from trainer.losses import ADVANTAGES, LOSSES, LossInputs, Rewards, likelihood
from trainer.settings import SUPERVISED, TrainerSettings

Advantage = Callable[[Rewards], Rewards]
"""From the rewards of one group to their advantages."""

Loss = Callable[[LossInputs], tuple[Tensor, Tensor]]
"""Returns each sampled token's loss, and whether that token was clipped."""


def advantage_function(settings: TrainerSettings) -> Advantage:
    function = _find("trainer.advantage", settings.advantage, ADVANTAGES)

    def checked(rewards: Rewards) -> Rewards:
        try:
            advantages = np.asarray(function(rewards.copy()), np.float64)
        except Exception as error:
            raise SaltstreamError(f"trainer.advantage failed: {format_error(error)}") from None
        if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
            raise ConfigError(
                f"trainer.advantage must return a finite number for each reward. For {rewards} it gave {advantages}."
            )
        return advantages

    return checked


def loss_function(settings: TrainerSettings) -> Loss:
    function = likelihood if settings.loss == SUPERVISED else _find("trainer.loss", settings.loss, LOSSES)

    def checked(inputs: LossInputs) -> tuple[Tensor, Tensor]:
        try:
            result = function(inputs)
        except torch.OutOfMemoryError:
            # The learner catches this, and tries again with smaller passes.
            raise
        except Exception as error:
            raise SaltstreamError(f"trainer.loss failed: {format_error(error)}") from None
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(inputs.logprobs))
        per_token = isinstance(losses, Tensor) and losses.shape == inputs.logprobs.shape
        if not (per_token and losses.requires_grad == inputs.logprobs.requires_grad):
            raise ConfigError(
                "trainer.loss must return a tensor with a loss for each token, computed from `logprobs`."
            )
        return losses, clipped.bool()

    return checked


def _find(setting: str, name: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    if name not in built_in and ":" not in name:
        raise ConfigError(
            f"{setting} must be {', '.join(built_in)}, module:attr or file.py:attr, not {name!r}."
        )
    function: Callable[..., Any] = built_in.get(name) or load_object(setting, name, os.getcwd())
    if not callable(function):
        raise ConfigError(f"{setting}: {name} is not a function.")
    return function
