"""The model and its optimizer. `backward` only reads the weights, and `update` alone changes them."""

import logging
import math
import threading
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from buffer.messages import Group, Probe, Span, TokenSequence
from trainer.lora import adapter_config
from trainer.losses import LossInputs, kl_to_reference, learning_rate
from trainer.network import Network
from trainer.objective import Objective
from trainer.packing import Sample, Tree, deal, pack
from trainer.ranks import ALONE_ON_CPU, Ranks
from trainer.settings import TrainerSettings

log = logging.getLogger(__name__)


class Packed(Struct, frozen=True):
    """One rank's share of a batch."""

    trees: list[Tree]
    loss_tokens: int  # all that were sampled, so that leaving out zero advantages changes nothing
    idle_passes: int = 0  # to keep in step with a rank that has more trees


class Pass(Struct):
    """What the forward pass saw. The lists have an array for each tree, over its sampled tokens."""

    trees: list[Tree]
    loss: float = 0.0
    kl: float | None = None
    log_ratios: list[NDArray[np.float32]] = []
    clipped: list[NDArray[np.bool_]] = []


def _tree_of(tokens: list[int]) -> Tree:
    sequence = TokenSequence(np.array(tokens, np.int32), np.empty(0, np.float32), [Span(1, len(tokens), 0)])
    return pack([Sample(sequence)], len(tokens))[0]


class Learner:
    def __init__(
        self,
        model: Any,
        settings: TrainerSettings,
        temperature: float,
        reference: Any = None,
        ranks: Ranks = ALONE_ON_CPU,
    ) -> None:
        """`reference` is the initial model, for the KL term."""
        self.model = model
        self.ranks = ranks
        self._network = Network(model, settings, ranks)
        self._reference = Network(reference.requires_grad_(False), settings, ranks) if reference else None
        self.weights = _weights_to_save(model)
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._trained, lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.interrupted = threading.Event()  # ends `backward` early
        self._objective = Objective(settings)
        self._settings = settings
        self._temperature = temperature

    def deal(self, groups: list[Group]) -> list[Packed]:
        """A share for each rank."""
        samples, loss_tokens = self._objective.samples(groups)
        budget, share = self._settings.micro_batch_tokens, self._network.shares_prefixes
        hands = deal(samples, budget, self.ranks.size, share=share)
        return [Packed(trees, loss_tokens, max(map(len, hands)) - len(trees)) for trees in hands]

    def backward(self, packed: Packed) -> Pass:
        """Accumulate the gradient of the loss, averaged over all of the batch's sampled tokens."""
        seen = Pass(packed.trees)
        for index, tree in enumerate(packed.trees + [_tree_of([0, 0])] * packed.idle_passes):
            if self.ranks.any(self.interrupted.is_set()):
                break
            with torch.no_grad():
                reference = self._reference.logprobs(tree, self._temperature) if self._reference else None
            logprobs = self._network.logprobs(tree, self._temperature)
            if index < len(packed.trees):
                loss = self._loss(tree, logprobs, reference, packed.loss_tokens, seen)
            else:
                loss = 0 * logprobs.sum()
            (loss * self.ranks.size).backward()  # FSDP takes the mean over ranks
        return seen

    def update(self, step: int) -> float:
        """Apply the gradient, unless there is none or it is not finite. Returns its norm."""
        weights = [weight for weight in self._trained if weight.grad is not None]
        if not weights:
            return 0.0
        total = torch.nn.utils.clip_grad_norm_(weights, self._settings.max_grad_norm)
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = learning_rate(step, self._settings)
            self.optimizer.step()
        elif self.ranks.rank == 0:
            log.warning("The gradient is not finite, so this step leaves the weights as they are")
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def probe(self, tokens: list[int]) -> Probe:
        return Probe(tokens, self._network.logprobs(_tree_of(tokens), 1.0).tolist())

    def _loss(
        self, tree: Tree, logprobs: Tensor, reference: Tensor | None, tokens: int, seen: Pass
    ) -> Tensor:
        sampled = logprobs.new_tensor(np.concatenate([sample.sequence.logprobs for sample in tree.samples]))
        advantages = logprobs.new_tensor(tree.per_token([sample.advantage for sample in tree.samples]))
        sequences = logprobs.new_tensor(tree.per_token(list(range(len(tree.samples)))), dtype=torch.long)
        inputs = LossInputs(logprobs, sampled, advantages, sequences, self._settings)
        losses, clipped = self._objective.losses(inputs)
        if reference is not None:
            kl = kl_to_reference(logprobs, reference)
            losses = losses + self._settings.kl_coef * kl
            seen.kl = (seen.kl or 0.0) + kl.sum().item() / tokens
        loss = losses.sum() / tokens
        seen.loss += loss.item()
        seen.log_ratios.append((logprobs.detach() - sampled).cpu().numpy())
        seen.clipped.append(clipped.cpu().numpy())
        return loss


def _weights_to_save(model: Any) -> dict[str, Tensor]:
    """An adapter alone, or else everything, with tied weights once.

    They are looked up once, because FSDP puts other tensors in their place during a pass.
    """
    if adapter_config(model):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    stored = model.state_dict().keys()
    return {
        name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in stored
    }
