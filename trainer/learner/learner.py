"""The model and its optimizer. `backward` only reads the weights, and `update` alone changes them."""

import gc
import logging
import math
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from buffer.errors import SaltstreamError
from buffer.messages import Group, Probe
from trainer.distributed.ranks import ALONE_ON_CPU, Ranks
from trainer.learner.changes import Changes
from trainer.learner.objective import Objective
from trainer.learner.teacher import TEACHER, LocalTeacher
from trainer.losses import kl_to_reference, learning_rate
from trainer.model.lora import adapter_config
from trainer.model.original import Original
from trainer.model.sharded_model import ShardedModel
from trainer.prefix_tree.packing import Sample, Tree, pack_for_ranks, tree_of
from trainer.settings import CPU_MICRO_BATCH, TrainerSettings

log = logging.getLogger(__name__)

MORE_MEMORY = (
    "train an adapter (trainer.lora.rank), lower engine.memory_share, or use more GPUs with torchrun."
)


class RankBatch(Struct, frozen=True):
    """One rank's share of a batch."""

    trees: list[Tree]
    loss_tokens: int  # the loss's denominator: the whole batch's sampled tokens, with zero advantage or not
    dummy_passes: int = 0  # FSDP needs every rank to run as many passes as the one with the most trees
    budget: int = 0  # the micro-batch size that the trees were cut for


class ForwardStats(Struct):
    """Figures from a step's forward passes. Each list has one array for each rank, [its sampled tokens]."""

    trees: list[Tree]
    loss: float = 0.0
    kl: float | None = None
    log_ratios: list[NDArray[np.float32]] = []
    clipped: list[NDArray[np.bool_]] = []
    teacher_kl: float | None = None


class Learner:
    def __init__(
        self,
        model: Any,
        settings: TrainerSettings,
        temperature: float,
        reference: Any = None,
        ranks: Ranks = ALONE_ON_CPU,
        teacher: Any = None,
        teacher_weight: float | None = None,
    ) -> None:
        """`reference` is the initial model, for the KL term. Without it, `model` switches its adapter off.

        With a `teacher_weight` and no `teacher`, each sequence brings the teacher's logprobs in its arrays.
        """
        self.model = model
        self.ranks = ranks
        self.original: Original | None = None  # the layout to save weights in, unless they are an adapter's
        self.sharded_model = ShardedModel(model, settings, temperature, ranks)
        self.micro_batch_tokens = settings.micro_batch_tokens or CPU_MICRO_BATCH
        self._reference = None
        if settings.kl_coef and adapter_config(model) and not reference:
            self._reference = self.sharded_model
        elif reference:
            self._reference = ShardedModel(reference.requires_grad_(False), settings, temperature, ranks)
        self._teacher = LocalTeacher(teacher, settings, ranks) if teacher else None
        self._teacher_weight = teacher_weight
        self.weights = weights_to_save(model)
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._trained, lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.changes: Changes | None = None  # from the first `write_patch` on
        self.interrupted = threading.Event()  # ends `backward` early
        self._objective = Objective(settings, has_teacher=teacher_weight is not None)
        self._settings = settings
        self._temperature = temperature

    def pack_for_ranks(self, groups: list[Group]) -> list[RankBatch]:
        """A share for each rank."""
        return self._pack_samples(*self._objective.samples(groups))

    def backward(self, rank_batch: RankBatch) -> ForwardStats:
        """Accumulate the gradient of the loss, averaged over all of the batch's sampled tokens.

        If memory runs out, it starts again with smaller passes, which add up to the same gradient.
        """
        while True:
            if rank_batch.budget not in (0, self.micro_batch_tokens):  # it was packed before memory ran out
                rank_batch = self._repack(rank_batch)
            try:
                return self._backward(rank_batch)
            except torch.OutOfMemoryError:
                pass  # the exception holds on to the failed pass's tensors until this block is left
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            self._use_less_memory(rank_batch)

    def update(self, step: int) -> float:
        """Apply the gradient, unless there is none or it is not finite. Returns its norm."""
        weights = [weight for weight in self._trained if weight.grad is not None]
        if not weights:
            return 0.0
        total = torch.nn.utils.clip_grad_norm_(weights, self._settings.max_grad_norm)
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if not math.isfinite(norm):
            if self.ranks.rank == 0:
                log.warning("The gradient is not finite, so this step leaves the weights as they are")
            self.optimizer.zero_grad()
            return norm
        self.optimizer.param_groups[0]["lr"] = learning_rate(step, self._settings)
        self.optimizer.step()
        # Freeing the gradients first leaves room for the search for changes.
        self.optimizer.zero_grad()
        if self.changes:
            self.changes.find()
        self.sharded_model.refresh()
        return norm

    def write_patch(self, folder: Path) -> bool:
        """Write what has changed in bfloat16 since the last call. False if this is the first, or too much has."""
        if self.changes:
            return self.changes.write_patch(folder)
        assert self.original is not None
        rounded = self.sharded_model.rounded_weights()
        self.changes = Changes(self.original.rename, self.weights, self.ranks, rounded)
        return False

    @torch.no_grad()
    def probe(self, tokens: list[int]) -> Probe:
        return Probe(tokens, self.sharded_model.logprobs(tree_of(tokens), 1.0).tolist())

    def _pack_samples(self, samples: list[Sample], loss_tokens: int) -> list[RankBatch]:
        budget = self.micro_batch_tokens
        models = (self.sharded_model, self._reference, self._teacher and self._teacher.model)
        share = all(model.shares_prefixes for model in models if model)
        per_rank = pack_for_ranks(samples, budget, self.ranks.size, share=share)
        passes = max(map(len, per_rank))
        return [RankBatch(trees, loss_tokens, passes - len(trees), budget) for trees in per_rank]

    def _repack(self, rank_batch: RankBatch) -> RankBatch:
        samples = [sample for tree in rank_batch.trees for sample in tree.samples]
        return self._pack_samples(samples, rank_batch.loss_tokens)[0]

    def _backward(self, rank_batch: RankBatch) -> ForwardStats:
        figures = []
        for index, tree in enumerate(rank_batch.trees + [tree_of([0, 0, 0])] * rank_batch.dummy_passes):
            if self.ranks.any(self.interrupted.is_set()):
                break
            reference = None
            if self._reference:
                with torch.no_grad():
                    own = self._reference is self.sharded_model
                    reference = self._reference.logprobs(tree, self._temperature, adapter=not own)
            taught = self._teacher.logprobs(tree) if self._teacher else None
            logprobs = self.sharded_model.logprobs(tree, self._temperature)
            if index < len(rank_batch.trees):
                loss, by_token = self._loss(tree, logprobs, reference, taught, rank_batch.loss_tokens)
                figures.append(by_token)
            else:
                loss = 0 * logprobs.sum()
            (loss * self.ranks.size).backward()  # FSDP takes the mean over ranks
        if not figures:
            return ForwardStats(rank_batch.trees)
        *summed, log_ratios, clipped = torch.cat(figures, 1).cpu().numpy()  # the step's only read-back
        loss, kl, teacher_kl = (float(row.sum(dtype=np.float64)) / rank_batch.loss_tokens for row in summed)
        return ForwardStats(
            rank_batch.trees,
            loss,
            kl if self._reference else None,
            [log_ratios],
            [clipped > 0],
            None if self._teacher_weight is None else teacher_kl,
        )

    def _loss(
        self, tree: Tree, logprobs: Tensor, reference: Tensor | None, taught: Tensor | None, tokens: int
    ) -> tuple[Any, Tensor]:
        """The tree's part of the loss, and [5, sampled tokens]: loss, both KLs, log ratio, and whether clipped."""
        inputs = self._objective.inputs(tree, logprobs)
        sampled = inputs.sampled_logprobs
        kl = teacher_kl = torch.zeros_like(sampled)
        if self._teacher_weight is not None:
            teacher_kl = logprobs.detach() - (inputs.arrays[TEACHER] if taught is None else taught)
            inputs = replace(inputs, advantages=inputs.advantages - self._teacher_weight * teacher_kl)
        losses, clipped = self._objective.losses(inputs)
        if reference is not None:
            kl = kl_to_reference(logprobs, reference)
            losses = losses + self._settings.kl_coef * kl
        rows = (losses, kl, teacher_kl, logprobs - sampled, clipped)
        return losses.sum() / tokens, torch.stack([row.detach().float().expand_as(sampled) for row in rows])

    def _use_less_memory(self, failed: RankBatch) -> None:
        """Halve the passes while that makes the largest one smaller. After that, recompute activations."""
        largest, was = _largest(failed), self.micro_batch_tokens
        if self.ranks.size > 1:
            raise SaltstreamError(
                f"The GPU ran out of memory in a pass of up to {largest} tokens, which sharded ranks cannot repeat. "
                f"Set trainer.micro_batch_tokens={max(largest // 2, 1)} or trainer.activation_checkpointing=true."
            )
        self.micro_batch_tokens = max(1, min(was, largest) // 2)
        if _largest(self._repack(failed)) < largest:
            change = f"trainer.micro_batch_tokens = {self.micro_batch_tokens}"
        elif self.sharded_model.recomputes is not True:
            # With recomputation the full size may fit again.
            self.micro_batch_tokens = self._settings.micro_batch_tokens or CPU_MICRO_BATCH
            self.sharded_model.recomputes = True
            change = "trainer.activation_checkpointing = true"
        else:
            raise SaltstreamError(
                f"The GPU ran out of memory in a pass of {largest} tokens, which cannot be made smaller. Lower "
                f"generator.max_context_tokens, or {MORE_MEMORY}"
            )
        log.warning(f"The GPU ran out of memory. Repeating the step, and going on, with {change}")


def _largest(rank_batch: RankBatch) -> int:
    return max((len(tree.tokens) for tree in rank_batch.trees), default=0)


def weights_to_save(model: Any) -> dict[str, Tensor]:
    """The adapter's weights if there is one, or else all weights and stored buffers. Tied weights appear once.

    They are looked up once, because FSDP puts other tensors in their place during a pass.
    """
    if adapter_config(model):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    stored = model.state_dict().keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in tensors if name in stored}
