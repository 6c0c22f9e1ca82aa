"""From one tree of samples to its loss: the forward passes, the run's loss function, and any further terms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollout.model.devices import to_device
from trainer.algorithms.functions import loss_function
from trainer.compute.sharded_model import ShardedModel
from trainer.losses import LossInputs
from trainer.prefix_tree.packing import Tree, tree_of
from trainer.settings import TrainerSettings


class Effect(NamedTuple):
    """What a term does to each sampled token. Every tensor is [sampled tokens]."""

    # The mean of this over the batch is logged.
    metric: Tensor
    # This is added to the advantage before the loss function sees it.
    advantage: Tensor | None = None
    # This is added to the result of the loss function.
    loss: Tensor | None = None


class Term(Protocol):
    """A part of the objective that compares the policy, which is the model in training, with another model."""

    # The name of its metric in metrics.jsonl.
    metric: str
    # The model that the term has loaded, if any. The trees must be packed in a way that it can run.
    model: ShardedModel | None

    def annotate(self, tree: Tree, policy: ShardedModel) -> dict[str, Tensor]:
        """Further entries for `LossInputs.arrays`. This runs without gradients, before the policy's own pass."""

    def effect(self, inputs: LossInputs) -> Effect: ...


class Objective:
    def __init__(
        self, policy: ShardedModel, settings: TrainerSettings, temperature: float, terms: Sequence[Term]
    ) -> None:
        self.terms = terms
        self._policy = policy
        self._settings = settings
        self._temperature = temperature
        self._loss = loss_function(settings)

    @property
    def models(self) -> list[ShardedModel]:
        return [self._policy, *(term.model for term in self.terms if term.model)]

    @property
    def shares_prefixes(self) -> bool:
        """Whether every model can run a tree that has branches."""
        return all(model.shares_prefixes for model in self.models)

    def loss(self, tree: Tree) -> tuple[Tensor, Tensor]:
        """The tree's part of the batch's loss, and figures for the metrics.

        The figures are [3 + terms, sampled tokens]. Their rows are the log ratio, whether the token was clipped, and
        the token's part of the batch's loss and of each term's metric.
        """
        inputs = self._loss_inputs(tree, *self._forward(tree))
        effects = [term.effect(inputs) for term in self.terms]
        for effect in effects:
            if effect.advantage is not None:
                inputs = replace(inputs, advantages=inputs.advantages + effect.advantage)
        losses, clipped = self._loss(inputs)
        for effect in effects:
            if effect.loss is not None:
                losses = losses + effect.loss

        weights = to_device(tree.per_token([sample.loss_weight for sample in tree.samples]), losses.device)
        losses, metrics = losses * weights, []
        if effects:
            shares = to_device(
                tree.per_token([sample.metric_weight for sample in tree.samples]), losses.device
            )
            metrics = [effect.metric * shares for effect in effects]
        rows = (inputs.logprobs - inputs.sampled_logprobs, clipped, losses, *metrics)
        return losses.sum(), torch.stack([row.detach().float().expand_as(weights) for row in rows])

    def dummy_loss(self) -> Tensor:
        """A loss of 0 that takes the same passes as a real one, for a rank that has run out of trees."""
        logprobs, _ = self._forward(tree_of([0, 0, 0]))
        return 0 * logprobs.sum()

    def _forward(self, tree: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """The terms' models run first, so that their memory is free again before the policy stores activations."""
        annotations: dict[str, Tensor] = {}
        with torch.no_grad():
            for term in self.terms:
                annotations |= term.annotate(tree, self._policy)
        return self._policy.logprobs(tree, self._temperature), annotations

    def _loss_inputs(self, tree: Tree, logprobs: Tensor, annotations: dict[str, Tensor]) -> LossInputs:
        send, samples = partial(to_device, device=logprobs.device), tree.samples
        return LossInputs(
            logprobs=logprobs,
            sampled_logprobs=send(np.concatenate([s.sequence.logprobs for s in samples], dtype=np.float32)),
            advantages=send(tree.at_sampled([sample.advantages for sample in samples])),
            sequences=send(tree.per_token(range(len(samples))).astype(np.int64)),
            settings=self._settings,
            tokens=send(tree.targets.copy()),
            arrays={name: send(array) for name, array in tree.loss_arrays().items()} | annotations,
        )
