"""One rank's model and optimizer. `backward` only reads the weights, and `update` alone changes them."""

import gc
import logging
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Probe
from rollout.model.tower import Tower
from rollout.settings import Dtype
from trainer.algorithms.objective import Objective, Term
from trainer.compute.images import StepImages
from trainer.compute.sharded_model import ShardedModel
from trainer.distributed.ranks import ALONE_ON_CPU, Ranks
from trainer.distributed.tensor_files import shares_of
from trainer.learner.optimizer import new_optimizer
from trainer.learner.schedule import learning_rate
from trainer.learner.snapshot import Snapshot
from trainer.model_files.original import Original
from trainer.model_files.writing import weights_to_save, write_weights
from trainer.prefix_tree.packing import PassLimits, RankBatch, Tree, pack_for_ranks, tree_of
from trainer.publish.changes import Changes
from trainer.settings import CPU_MICRO_BATCH, TrainerSettings

log = logging.getLogger(__name__)

MORE_MEMORY = (
    "train an adapter (trainer.lora.rank), lower engine.memory_share, or use more GPUs with torchrun."
)


class ForwardStats(Struct):
    """Figures from a batch's forward passes."""

    trees: list[Tree]
    loss: float = 0.0
    # The metric of each term of the objective, by name.
    terms: dict[str, float] = {}
    # These two have an array of [sampled tokens] from each rank, in the order of `trees`.
    log_ratios: list[NDArray[np.float32]] = []
    clipped: list[NDArray[np.bool_]] = []

    @staticmethod
    def joined(parts: "list[ForwardStats]", scale: float = 1.0) -> "ForwardStats":
        """The parts' losses and terms are summed, and multiplied by `scale`."""
        names = {name for part in parts for name in part.terms}
        return ForwardStats(
            [tree for part in parts for tree in part.trees],
            scale * sum(part.loss for part in parts),
            {name: scale * sum(part.terms.get(name, 0.0) for part in parts) for name in sorted(names)},
            [array for part in parts for array in part.log_ratios],
            [array for part in parts for array in part.clipped],
        )


class Learner:
    def __init__(
        self,
        model: Any,
        settings: TrainerSettings,
        temperature: float,
        terms: Sequence[Term] = (),
        ranks: Ranks = ALONE_ON_CPU,
        original: Original | None = None,
    ) -> None:
        """Weights are saved in the layout of `original`. A model with a LoRA adapter has none, and saves that."""
        self.model = model
        self.ranks = ranks
        self.original = original
        self.sharded_model = ShardedModel(model, settings, temperature, ranks)
        self.objective = Objective(self.sharded_model, settings, temperature, terms)
        self.micro_batch_tokens = settings.micro_batch_tokens or CPU_MICRO_BATCH
        self.weights = weights_to_save(model)
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        named = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
        self.optimizer = new_optimizer(named, settings)
        # This is set if the run publishes its versions as patches.
        self.changes: Changes | None = None
        # Setting this event ends a `backward` that is `stoppable` early.
        self.interrupted = threading.Event()
        self._snapshot: Snapshot
        self._settings = settings

    def use_tower(self, tower: Tower) -> None:
        """From now on its batches may have images."""
        if not self.objective.shares_prefixes:
            raise ConfigError(
                "This model cannot be trained on images, because it cannot run on packed tokens."
            )
        images = StepImages(tower)
        for model in self.objective.models:
            model.images = images

    @property
    def limits(self) -> PassLimits:
        """Ranks that share their trees count as one."""
        shares = self.ranks.size // self._settings.context_parallel
        return PassLimits(self.micro_batch_tokens, shares, self.objective.shares_prefixes)

    def backward(self, rank_batch: RankBatch, stoppable: bool = True) -> ForwardStats:
        """Add the gradient of this rank's share of a batch to the weights' gradients.

        If memory runs out, this starts again with smaller passes, which add up to the same gradient.
        """
        while True:
            # The budgets differ if memory has run out since the batch was packed.
            if rank_batch.budget not in (0, self.micro_batch_tokens):
                rank_batch = self._repack(rank_batch)
            try:
                return self._backward(rank_batch, stoppable)
            except torch.OutOfMemoryError:
                # The exception holds on to the failed pass's tensors, so the cleaning up is outside this block.
                pass
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            self._use_less_memory(rank_batch)

    @torch.no_grad()
    def measure(self, rank_batch: RankBatch) -> ForwardStats:
        """The forward passes alone."""
        return self._backward(rank_batch, stoppable=True)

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
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(step, self._settings)
        self.optimizer.step()
        # Freeing the gradients first leaves room for the search for changes.
        self.optimizer.zero_grad()
        if self.changes:
            self.changes.find()
        self.sharded_model.refresh()
        return norm

    @torch.no_grad()
    def probe(self, tokens: list[int]) -> Probe:
        return Probe(tokens, self.sharded_model.logprobs(tree_of(tokens), 1.0).tolist())

    def save_patch(self, folder: str) -> bool:
        """Write what the last update changed. Returns False if this version cannot be a patch."""
        return self.changes is not None and self.changes.write_patch(Path(folder))

    def save_weights(self, folder: str, dtype: Dtype) -> dict[str, str]:
        """Returns the file of each tensor that this rank wrote."""
        return write_weights(shares_of(self.weights), self.original, self.ranks, _shared(folder), dtype)

    def snapshot(self, copy: bool) -> bool:
        """Note the weights and the optimizer for `save_snapshot`. Returns whether they were copied to the host."""
        self._snapshot = Snapshot(self.weights, self.optimizer, self.original, self.ranks)
        return copy and self._snapshot.copy_to_host()

    def save_snapshot(self, folder: str) -> dict[str, str]:
        """Returns the file of each weight that this rank wrote. The snapshot's memory is then freed."""
        snapshot = self._snapshot
        del self._snapshot
        return snapshot.write(_shared(folder))

    def _backward(self, rank_batch: RankBatch, stoppable: bool) -> ForwardStats:
        if self.sharded_model.images:
            self.sharded_model.images.hold(rank_batch.images)
        figures = []
        for tree in [*rank_batch.trees, *[None] * rank_batch.dummy_passes]:
            if stoppable and self.ranks.any(self.interrupted.is_set()):
                break
            if tree is None:
                loss = self.objective.dummy_loss()
            else:
                loss, by_token = self.objective.loss(tree)
                figures.append(by_token)
            # FSDP takes the mean of the ranks' gradients, and we want their sum.
            if torch.is_grad_enabled():
                (loss * self.ranks.size).backward()
        # Rank 0 has packed the other ranks' trees, so they need not send those back.
        trees = rank_batch.trees if self.ranks.rank == 0 else []
        if not figures:
            return ForwardStats(trees)
        # This is the only time that the passes wait for a GPU.
        log_ratios, clipped, *parts = torch.cat(figures, 1).cpu().numpy()
        batch_loss, *metrics = (float(row.sum(dtype=np.float64)) for row in parts)
        terms = {term.metric: value for term, value in zip(self.objective.terms, metrics, strict=True)}
        return ForwardStats(trees, batch_loss, terms, [log_ratios], [clipped > 0])

    def _repack(self, rank_batch: RankBatch) -> RankBatch:
        samples = [sample for tree in rank_batch.trees for sample in tree.samples]
        return pack_for_ranks(samples, self.limits)[0].with_images(rank_batch.images)

    def _use_less_memory(self, failed: RankBatch) -> None:
        """Halve the budget for as long as that makes the largest pass smaller. After that, recompute activations."""
        largest, was = _largest(failed), self.micro_batch_tokens
        if self.ranks.size > 1:
            raise SaltstreamError(
                f"The GPU ran out of memory in a pass of up to {largest} tokens, which sharded ranks cannot repeat. "
                f"Set trainer.micro_batch_tokens={max(largest // 2, 1)} or trainer.activation_checkpointing=true. "
                "If one episode is that long, raise trainer.context_parallel."
            )
        self.micro_batch_tokens = max(1, min(was, largest) // 2)
        if _largest(self._repack(failed)) < largest:
            change = f"trainer.micro_batch_tokens = {self.micro_batch_tokens}"
        elif self.sharded_model.recomputes is not True:
            # With recomputation, passes of the full size may fit again.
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


def _shared(folder: str) -> Path:
    if not Path(folder).is_dir():
        raise SaltstreamError("It cannot see the run folder, which all ranks must share.")
    return Path(folder)
