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
from trainer.losses import LossInputs, kl_to_reference, learning_rate
from trainer.objective import Objective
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
    kl: float | None = None
    log_ratios: list[NDArray[np.float32]] = field(default_factory=list)
    clipped: list[NDArray[np.bool_]] = field(default_factory=list)


class Learner:
    def __init__(
        self, model: Any, settings: TrainerSettings, temperature: float, reference: Any = None
    ) -> None:
        """`reference` is the initial model, for the KL term."""
        self.model = model
        self._reference = reference
        self._objective = Objective(settings)
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.interrupted = threading.Event()  # ends `backward` early
        self._settings = settings
        self._temperature = temperature
        self._shares = model.config._attn_implementation == ATTENTION
        self._logprobs = tree_logprobs if self._shares else plain_logprobs

    def pack(self, groups: list[Group]) -> Packed:
        samples, loss_tokens = self._objective.samples(groups)
        return Packed(pack(samples, self._settings.micro_batch_tokens, share=self._shares), loss_tokens)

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
            sequences = logprobs.new_tensor(tree.per_token(list(range(len(tree.samples)))), dtype=torch.long)
            inputs = LossInputs(logprobs, sampled, advantages, sequences, self._settings)
            losses, clipped = self._objective.losses(inputs)
            if self._reference is not None:
                with torch.no_grad():
                    reference = self._logprobs(self._reference, tree, self._temperature)
                kl = kl_to_reference(logprobs, reference)
                losses = losses + self._settings.kl_coef * kl
                seen.kl = (seen.kl or 0.0) + kl.sum().item() / packed.loss_tokens
            loss = losses.sum() / packed.loss_tokens
            loss.backward()
            seen.loss += loss.item()
            seen.log_ratios.append((logprobs.detach() - sampled).cpu().numpy())
            seen.clipped.append(clipped.cpu().numpy())
        return seen

    def update(self, step: int) -> float:
        """Apply the gradient, unless there is none or it is not finite. Returns its norm."""
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        if not parameters:
            return 0.0
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, self._settings.max_grad_norm))
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = learning_rate(step, self._settings)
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
