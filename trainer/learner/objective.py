"""The run's advantage and loss functions, with checks around those that the user wrote."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Group
from rollout.model.devices import to_device
from rollout.tasks.loading import load_object
from rollout.tasks.user_code import format_error
from trainer.learner.credit import by_token, turn_advantages
from trainer.losses import ADVANTAGES, LOSSES, LossInputs, Rewards
from trainer.prefix_tree.packing import Sample, Tree
from trainer.settings import TrainerSettings


def _find(setting: str, name: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    if name not in built_in and ":" not in name:
        raise ConfigError(
            f"{setting} must be {', '.join(built_in)}, module:attr or file.py:attr, not {name!r}."
        )
    function: Callable[..., Any] = built_in.get(name) or load_object(setting, name, os.getcwd())
    if not callable(function):
        raise ConfigError(f"{setting}: {name} is not a function.")
    return function


class Objective:
    def __init__(self, settings: TrainerSettings, *, has_teacher: bool = False) -> None:
        self._settings = settings
        self._advantage = _find("trainer.advantage", settings.advantage, ADVANTAGES)
        self._loss = _find("trainer.loss", settings.loss, LOSSES)
        # With a KL term, a teacher or an unknown loss, a sample can have a gradient without an advantage.
        self._needs_all = settings.kl_coef > 0 or has_teacher or settings.loss not in LOSSES

    def samples(self, groups: list[Group]) -> tuple[list[Sample], int]:
        """The samples that can have a gradient, and the number of tokens that the loss is averaged over."""
        samples, tokens = [], 0
        for group in groups:
            for trajectory, own in zip(group.trajectories, self._credited(group), strict=True):
                if self._settings.mask_truncated and trajectory.truncated:
                    continue
                tokens += sum(len(sample.sequence.logprobs) for sample in own)
                samples += [sample for sample in own if self._needs_all or sample.advantages.any()]
        return samples, tokens

    def inputs(self, tree: Tree, logprobs: Tensor) -> LossInputs:
        """`logprobs` is [sampled tokens], sample by sample."""
        sequences = [sample.sequence for sample in tree.samples]
        send = partial(to_device, device=logprobs.device)
        dtypes = {name: array.dtype for sequence in sequences for name, array in sequence.arrays.items()}
        arrays = {
            name: np.concatenate([s.arrays.get(name, np.zeros(len(s.logprobs), dtype)) for s in sequences])
            for name, dtype in dtypes.items()
        }
        return LossInputs(
            logprobs,
            send(np.concatenate([sequence.logprobs for sequence in sequences], dtype=np.float32)),
            send(np.concatenate([sample.advantages for sample in tree.samples])),
            send(tree.per_token(list(range(len(sequences)))).astype(np.int64)),
            self._settings,
            send(tree.targets.copy()),
            {name: send(array) for name, array in arrays.items()},
        )

    def losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped. Both are [sampled tokens]."""
        try:
            result = self._loss(inputs)
        except torch.OutOfMemoryError:  # the learner tries again with less
            raise
        except Exception as error:
            raise SaltstreamError(f"trainer.loss failed: {format_error(error)}") from None
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(inputs.logprobs))
        per_token = isinstance(losses, Tensor) and losses.shape == inputs.logprobs.shape
        if not (per_token and losses.requires_grad):
            raise ConfigError(
                "trainer.loss must return a tensor with a loss for each token, computed from `logprobs`."
            )
        return losses, clipped.bool()

    def _credited(self, group: Group) -> Iterator[list[Sample]]:
        """The samples of each trajectory, with their advantages."""
        trajectories, version = group.trajectories, group.start_version
        if self._settings.credit == "turn":
            for trajectory, turns in zip(
                trajectories, turn_advantages(trajectories, self._advantages), strict=True
            ):
                yield [
                    Sample(sequence, 0.0, version, by_token(trajectory, index, turns))
                    for index, sequence in enumerate(trajectory.sequences)
                ]
        else:
            rewards = np.array([trajectory.reward for trajectory in trajectories], np.float64)
            for trajectory, advantage in zip(trajectories, self._advantages(rewards), strict=True):
                yield [Sample(sequence, float(advantage), version) for sequence in trajectory.sequences]

    def _advantages(self, rewards: Rewards) -> Rewards:
        try:
            advantages = np.asarray(self._advantage(rewards.copy()), np.float64)
        except Exception as error:
            raise SaltstreamError(f"trainer.advantage failed: {format_error(error)}") from None
        if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
            raise ConfigError(
                f"trainer.advantage must return a finite number for each reward. For {rewards} it gave {advantages}."
            )
        return advantages
