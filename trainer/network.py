"""A model made ready to train: on its device, in its precision, and sharded by FSDP2 if ranks share it.

Blocks are converted and sharded one at a time, so no rank ever holds the whole model in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from rollout.cpu_linear import speed_up_training
from rollout.models import ATTENTION
from trainer.packing import Tree
from trainer.ranks import Ranks
from trainer.settings import TrainerSettings
from trainer.tree_forward import plain_logprobs, recomputed, tree_logprobs


class _Root(nn.Module):
    """FSDP gathers embeddings and head around its root's forward pass, and we call them one by one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Network:
    def __init__(self, model: Any, settings: TrainerSettings, ranks: Ranks) -> None:
        """Weights that train become float32 masters. Frozen ones are kept in the compute dtype."""
        self.shares_prefixes = model.config._attn_implementation == ATTENTION
        self._model = model
        self._root: Any = _Root(model)
        self._ranks = ranks
        self._dtype = getattr(torch, settings.compute_dtype)
        blocks = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
        sharding: dict[str, Any] = {}
        if ranks.size > 1:
            sharding["mesh"] = init_device_mesh(ranks.device.type, (ranks.size,))
            sharding["mp_policy"] = fsdp.MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32)
        placed: set[nn.Module] = set()
        for unit in (*blocks, self._root):
            for module in (m for m in unit.modules() if m not in placed):
                self._place(module)
                placed.add(module)
            if self._dtype == torch.float32:
                speed_up_training(unit)
            if settings.activation_checkpointing and unit is not self._root:
                unit.forward = partial(recomputed, unit.forward)  # type: ignore[method-assign]
            if sharding:
                fsdp.fully_shard(unit, **sharding)

    def logprobs(self, tree: Tree, temperature: float) -> Tensor:
        """[sampled tokens]. Every rank must call this as often as the others."""
        method = tree_logprobs if self.shares_prefixes else plain_logprobs
        autocast = self._ranks.size == 1 and self._dtype != torch.float32  # FSDP casts as it gathers
        with torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=autocast):
            result: Tensor = self._root(partial(method, self._model, tree, temperature))
        if self._ranks.size > 1 and not torch.is_grad_enabled():
            self._root.reshard()  # or it would keep these weights through the next update
        return result

    def _place(self, module: nn.Module) -> None:
        device = self._ranks.device
        for weight in module.parameters(recurse=False):
            dtype = torch.float32 if weight.requires_grad else self._dtype
            weight.data = weight.data.to(device, dtype, copy=self._ranks.size == 1)  # and let go of the file
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
