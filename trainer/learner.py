"""The model and its optimizer. `backward` only reads the weights, and `update` alone changes them."""

import logging
import math
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from buffer.messages import Group, Probe, Span, TokenSequence
from rollout.models import ATTENTION
from trainer.losses import clipped_loss, group_advantages
from trainer.packing import Sample, Tree, pack
from trainer.settings import TrainerSettings
from trainer.tree_forward import plain_logprobs, tree_logprobs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    trees: list[Tree]
    loss_tokens: int  # all that were sampled, so that leaving out zero advantages changes nothing


@dataclass
class Pass:
    """What the forward pass saw. The lists have an array for each tree, over its sampled tokens."""

    trees: list[Tree]
    loss: float = 0.0
    log_ratios: list[NDArray[np.float32]] = field(default_factory=list)
    clipped: list[NDArray[np.bool_]] = field(default_factory=list)


class Learner:
    def __init__(self, model: Any, settings: TrainerSettings, temperature: float) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.interrupted = threading.Event()  # ends `backward` early
        self._settings = settings
        self._temperature = temperature
        self._shares = model.config._attn_implementation == ATTENTION
        self._logprobs = tree_logprobs if self._shares else plain_logprobs

    def pack(self, groups: list[Group]) -> Packed:
        samples = []
        for group in groups:
            advantages = group_advantages(np.array([t.reward for t in group.trajectories], np.float64))
            for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
                if advantage:
                    samples += [Sample(s, advantage, group.start_version) for s in trajectory.sequences]
        trees = pack(samples, self._settings.micro_batch_tokens, share=self._shares)
        return Packed(trees, sum(len(s.logprobs) for group in groups for s in group.sequences))

    def backward(self, packed: Packed) -> Pass:
        """Accumulate the gradient of the loss, averaged over all of the batch's sampled tokens."""
        seen = Pass(packed.trees)
        for tree in packed.trees:
            if self.interrupted.is_set():
                break
            logprobs = self._logprobs(self.model, tree, self._temperature)
            sampled = logprobs.new_tensor(
                np.concatenate([sample.sequence.logprobs for sample in tree.samples])
            )
            advantages = logprobs.new_tensor(tree.per_token([sample.advantage for sample in tree.samples]))
            losses, clipped = clipped_loss(logprobs, sampled, advantages, self._settings)
            loss = losses.sum() / packed.loss_tokens
            loss.backward()
            seen.loss += loss.item()
            seen.log_ratios.append((logprobs.detach() - sampled).cpu().numpy())
            seen.clipped.append(clipped.cpu().numpy())
        return seen

    def update(self) -> float:
        """Apply the gradient, unless there is none or it is not finite. Returns its norm."""
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        if not parameters:
            return 0.0
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, self._settings.max_grad_norm))
        if math.isfinite(norm):
            self.optimizer.step()
        else:
            log.warning("The gradient is not finite, so this step leaves the weights as they are")
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def probe(self, tokens: list[int]) -> Probe:
        sequence = TokenSequence(
            np.array(tokens, np.int32), np.empty(0, np.float32), [Span(1, len(tokens), 0)]
        )
        (tree,) = pack([Sample(sequence)], len(tokens))
        return Probe(tokens, self._logprobs(self.model, tree, 1.0).tolist())
