"""Mixed precision on one device: passes run on a 16-bit copy of the float32 master weights."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class WorkingCopy:
    """Gradients are added up on the masters, in float32. Frozen weights and buffers are shared with them."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._masters: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._copies: list[Tensor] = [nn.Parameter(master.detach().to(dtype)) for master in self._masters]
        replacements = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        for master, copy in zip(self._masters, self._copies, strict=True):
            replacements[id(master)] = copy
            copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        self.model: Any = deepcopy(model, replacements)

    def copies(self) -> dict[Tensor, Tensor]:
        """The 16-bit copy of each master."""
        return dict(zip(self._masters, self._copies, strict=True))

    @torch.no_grad()
    def refresh(self) -> None:
        """Call it whenever the masters have changed."""
        if self._masters:
            torch._foreach_copy_(self._copies, self._masters)


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None  # first, so that running out of memory below leaves nothing behind
    assert gradient is not None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
