"""The learning rate. It follows from the step and the settings alone, so a checkpoint need not store it."""

import math

from trainer.settings import TrainerSettings


def learning_rate(step: int, settings: TrainerSettings) -> float:
    """The rate of `step`, counted from 1. A falling rate would reach 0 one step after the last, so no step has 0."""
    peak = max(settings.warmup_steps, 1)
    if step <= peak or settings.lr_schedule == "constant":
        return settings.lr * min(1.0, step / peak)
    done = (step - peak) / (max(settings.steps, step) + 1 - peak)
    share = 1 - done if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr * share
