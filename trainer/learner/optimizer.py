"""Builds the run's optimizer: AdamW, or the one that `trainer.optimizer` names."""

import inspect
import os
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from buffer.errors import ConfigError
from rollout.tasks.loading import load_object
from rollout.tasks.tracebacks import format_error
from trainer.settings import TrainerSettings


def new_optimizer(weights: Iterable[tuple[str, Tensor]], settings: TrainerSettings) -> Optimizer:
    """`weights` are those to train, with their names. As in transformers, norms and biases get no weight decay."""
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for name, weight in weights:
        (decayed if weight.ndim > 1 and not name.endswith("bias") else exempt).append(weight)
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": exempt, "weight_decay": 0.0},
    ]
    given = {"lr": settings.lr, "betas": settings.adam_betas, "eps": settings.adam_eps}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    groups = [group for group in groups if group["params"]]
    if settings.optimizer is None:
        return torch.optim.AdamW(groups, fused=True, **options)

    make = load_object("trainer.optimizer", settings.optimizer, os.getcwd(), watch_edits=False)
    if twice := getattr(make, "keywords", {}).keys() & {"weight_decay", *options}:
        raise ConfigError(
            f"trainer.optimizer = {settings.optimizer!r} sets {min(twice)}, and the run's setting would replace that. "
            "Set it under [trainer] alone."
        )
    try:
        inspect.signature(make).bind(groups, **options)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"trainer.optimizer = {settings.optimizer!r} must take the weights and {', '.join(options)}: {error}. "
            "If it has no betas or eps, leave trainer.adam_betas and trainer.adam_eps out."
        ) from None
    optimizer: Optimizer = make(groups, **options)
    return optimizer


def check_optimizer(settings: TrainerSettings, ranks: int) -> None:
    """Take a step on a tiny layer, and refuse an optimizer that a checkpoint could not restore."""
    if settings.optimizer is None:
        return
    layer, name = nn.Linear(3, 4), f"trainer.optimizer = {settings.optimizer!r}"
    layer(torch.ones(3)).sum().backward()
    try:
        optimizer = new_optimizer(layer.named_parameters(), settings)
        before = deepcopy(_options(optimizer))
        optimizer.step()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{name} fails on a linear layer. {format_error(error)}") from None

    if settings.weight_decay and "weight_decay" not in optimizer.defaults:
        raise ConfigError(f"{name} has no weight decay. Leave trainer.weight_decay out.")
    states = [(weight, value) for weight, state in optimizer.state.items() for value in state.values()]
    if repr(before) != repr(_options(optimizer)) or not all(
        isinstance(value, int | float) or (isinstance(value, Tensor) and value.dtype == torch.float32)
        for _, value in states
    ):
        raise ConfigError(
            f"{name} keeps state that a checkpoint cannot hold, so a resume would be wrong. Choose one whose state is "
            "numbers and float32 tensors, for each weight."
        )
    if ranks > 1 and any(getattr(value, "shape", ()) not in ((), weight.shape) for weight, value in states):
        raise ConfigError(
            f"{name} keeps state of another shape than its weight, which cannot be sharded. Choose another, or train "
            "without torchrun."
        )


def _options(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]
