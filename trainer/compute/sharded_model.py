"""A model made ready to train: on its device, in its precision, and sharded by FSDP2 if ranks share it.

Blocks are converted and sharded one at a time, so no rank ever holds the whole model in float32.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from buffer.messages import Kept
from rollout.model.cpu_linear import speed_up_training
from rollout.model.devices import to_device, uses_fused_kernels
from rollout.model.models import ATTENTION, AttentionBackend, AttentionSurvey, head_logits, hidden_states
from rollout.model.packed_check import why_not_packed
from rollout.model.recurrent import accept_recurrence, recurrent_layers
from trainer.compute.compiled import Compiler
from trainer.compute.images import StepImages
from trainer.compute.working_copy import WorkingCopy
from trainer.distributed.ranks import Ranks
from trainer.model_files.lora import adapter_off
from trainer.prefix_tree.context_parallel import SharedTree, cannot_share, check_sharing, sharing_group
from trainer.prefix_tree.fused_attention import FusedTreeAttention, check_fused, why_not_fused
from trainer.prefix_tree.head import Pick, chunked_logprobs, pick, plain_logprobs
from trainer.prefix_tree.packing import Tree, tree_of
from trainer.prefix_tree.recompute import recomputed
from trainer.prefix_tree.recurrence import TreeRecurrence, check_recurrence
from trainer.prefix_tree.tiled_attention import TiledTreeAttention
from trainer.settings import CPU_MICRO_BATCH, TrainerSettings

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head only inside its root's `forward`, so our passes run inside this one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def blocks_of(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


class ShardedModel:
    def __init__(self, model: Any, settings: TrainerSettings, temperature: float, ranks: Ranks) -> None:
        """Weights that train become float32 masters. Frozen ones are kept in the compute dtype."""
        self.shares_prefixes = model.config._attn_implementation == ATTENTION
        self.recomputes = settings.activation_checkpointing or False  # all layers, or a number of them
        self.images: StepImages | None = None  # the learner sets this, if the run has images
        self._ranks = ranks
        self._sharing = None  # the ranks that share each tree with this one, if any do
        if ranks.size > 1 and settings.context_parallel > 1:
            check_sharing(model, settings.context_parallel)
            self._sharing = sharing_group(ranks.device.type, settings.context_parallel)
        self._dtype = getattr(torch, settings.compute_dtype or "float32")
        self._placed: set[nn.Module] = set()
        self._copy: WorkingCopy | None = None
        if ranks.size == 1 and self._dtype != torch.float32:  # with more ranks, FSDP casts as it gathers
            self._place(model)
            self._copy = WorkingCopy(model, self._dtype)
        self._model = self._copy.model if self._copy else model
        self._root: Any = _Root(self._model)
        self._recurrent = recurrent_layers(self._model) if self.shares_prefixes else []
        carries_state = self._recurrence_works()  # it needs whole layers, so it comes before sharding

        fused = uses_fused_kernels(settings.kernels, ranks.device)
        compiles = (fused and ranks.device.type == "cuda") if settings.compile is None else settings.compile
        self.fused = self.compiled = False
        self._pick: Pick | None = pick if fused else None
        self._prepare_blocks(compiles and self.shares_prefixes)
        if self.shares_prefixes and not self._packing_works(carries_state):
            self.shares_prefixes = False
            self._model.config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"
            if ranks.size > 1:
                # An error in the check leaves its block's weights gathered, until a pass gets through it.
                with torch.no_grad():
                    self.logprobs(tree_of([0, 0, 0]), temperature)
        self.fused = fused and self.shares_prefixes and self._fused_attention_works()
        if compiles and self.shares_prefixes:
            self._compile(settings.micro_batch_tokens or CPU_MICRO_BATCH, temperature)

    def logprobs(
        self, tree: Tree, temperature: float, *, adapter: bool = True, whole_vocabulary: bool = False
    ) -> Tensor:
        """[sampled tokens], normalised as they were sampled. Every rank must call this as often as the others."""
        with nullcontext() if adapter else adapter_off(self._model):
            return self._run(
                partial(self._logprobs, tree, temperature, None if whole_vocabulary else tree.kept())
            )

    def rounded_weights(self) -> dict[Tensor, Tensor]:
        """The bfloat16 copy of each master weight that has one."""
        return self._copy.copies() if self._copy else {}

    def refresh(self) -> None:
        """Call it whenever the master weights have changed."""
        if self._copy:
            self._copy.refresh()

    def _logprobs(self, tree: Tree, temperature: float, kept: Kept | None) -> Tensor:
        model, device = self._model, self._ranks.device
        arrays = tree.model_inputs()
        if not self.shares_prefixes:
            inputs = {name: to_device(array, device) for name, array in arrays.items()}
            return plain_logprobs(
                model, tree.tokens, tree.predictors, tree.targets, temperature, kept, None, **inputs
            )
        backend: AttentionBackend = (FusedTreeAttention if self.fused else TiledTreeAttention)(tree, device)
        nodes, predictors, targets = np.arange(len(tree.tokens)), tree.predictors, tree.targets
        if shared := self._sharing and SharedTree(tree, backend, self._sharing):
            backend, nodes, predictors = shared, shared.nodes, shared.predictors
            targets, kept = targets[shared.targets], kept and kept.of(shared.targets)
        tokens, positions = (to_device(array[nodes], device) for array in (tree.tokens, tree.positions))
        inputs = {name: to_device(array[nodes], device) for name, array in arrays.items()}
        recurrence = TreeRecurrence(tree, model.config, device) if self._recurrent else None
        laid = self.images.laid_into(model, tree, nodes, tokens) if self.images else None
        hidden = hidden_states(model, tokens, positions, backend, recurrence, laid, **inputs)
        head, roomy = partial(head_logits, model), device.type != "cpu" and not self.recomputes
        logprobs = chunked_logprobs(
            model, head, hidden, predictors, targets, temperature, self._pick, roomy=roomy, kept=kept
        )
        return shared.joined(logprobs) if shared else logprobs

    def _run(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        if self._ranks.size > 1 and not torch.is_grad_enabled():
            self._root.reshard()  # without a backward pass, FSDP would keep the gathered weights past the update
        return result

    def _prepare_blocks(self, compiles: bool) -> None:
        sharding: dict[str, Any] = {}
        if self._ranks.size > 1:
            sharding["mesh"] = init_device_mesh(self._ranks.device.type, (self._ranks.size,))
            sharding["mp_policy"] = fsdp.MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32)
        language = set(
            self._model.get_decoder().modules()
        )  # it may have a vision tower, which never runs here
        layer = 0
        for unit in (*blocks_of(self._model), self._root):
            if not self._copy:
                self._place(unit)
            if self._dtype == torch.float32 and not compiles:
                speed_up_training(unit)
            if unit is not self._root:
                unit.forward = partial(self._run_block, layer, unit.forward)
                layer += unit in language
            if sharding:
                fsdp.fully_shard(unit, **sharding)

    def _compile(self, pass_tokens: int, temperature: float) -> None:
        vocabulary = self._model.config.get_text_config().vocab_size
        compiler = Compiler(self._ranks.device, self._dtype, vocabulary, pass_tokens)
        compiler.compile_blocks(blocks_of(self._model), partial(self.logprobs, temperature=temperature))
        self._pick = compiler.compile_pick(temperature)
        self.compiled = not compiler.failed

    def _run_block(self, layer: int, forward: Callable[..., Any], /, *args: object, **options: object) -> Any:
        """The first layers are the ones to recompute. By the time that happens, the later ones have been freed."""
        if self.recomputes is True or layer < self.recomputes:
            return recomputed(forward, *args, **options)
        return forward(*args, **options)

    def _place(self, unit: nn.Module) -> None:
        device, alone = self._ranks.device, self._ranks.size == 1
        for module in (module for module in unit.modules() if module not in self._placed):
            self._placed.add(module)
            for weight in module.parameters(recurse=False):
                dtype = torch.float32 if weight.requires_grad else self._dtype
                weight.data = weight.data.to(device, dtype, copy=alone)  # a copy frees the mapped file
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def _recurrence_works(self) -> bool:
        for layer in self._recurrent:
            accept_recurrence(layer)
        like = torch.empty(0, dtype=self._dtype, device=self._ranks.device)
        kinds = {type(layer): layer for layer in self._recurrent}
        return not any(check_recurrence(layer, self._model.config, like) for layer in kinds.values())

    @torch.no_grad()
    def _packing_works(self, carries_state: bool) -> bool:
        reason = self._run(partial(why_not_packed, self._model, self._dtype, self._ranks.device))
        if not carries_state:
            reason = "its recurrent layers cannot go on from a shared state"
        failed = self._ranks.any(bool(reason))
        reason = reason or "it failed its self-check on another rank"
        if failed and self._sharing:
            raise cannot_share(self._model, reason)
        if failed and self._ranks.rank == 0:
            log.info(f"Training one sequence at a time, without sharing prefixes, because {reason}")
        return not failed

    def _fused_attention_works(self) -> bool:
        survey = AttentionSurvey()
        with torch.no_grad():
            self._run(partial(survey.run, self._model))
        for layer, query, key in survey.kinds():
            if reason := why_not_fused(layer, query):
                log.info(f"The trainer's attention takes the slower, portable path, because {reason}")
            if reason or check_fused(layer, query, key):
                return False
        return True
