"""Compiles the parts of a pass that are bound by memory traffic: norms, gated MLPs and the log-softmax.

The compiled code serves all layers and all lengths. Attention stays outside, so no attention backend is traced.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.modeling.devices import random_tensors, self_check
from trainer.prefix_tree.head import Pick, pick

ROWS = 67  # tokens in a self-check. A length equal to another dimension would be compiled as a special case


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Mixed-order reductions are chosen by length, so a long pass would get a new kernel that was never checked.
    compiled = torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})
    # One norm's code has variants by width, by rank, and with and without gradients. The default limit is 8.
    return torch._dynamo.config.patch(recompile_limit=32)(compiled)  # type: ignore[no-any-return]


class Compiler:
    """Each kind of module is checked once. After a failure nothing more is compiled."""

    def __init__(self, device: torch.device, dtype: torch.dtype, model_config: Any) -> None:
        self.failed = False
        self._like = torch.empty(0, device=device, dtype=dtype)
        self._config = model_config
        self._checked: set[tuple[type, int]] = set()

    def compile_block(self, block: nn.Module) -> None:
        """Call it before the block is sharded."""
        for module in block.modules():
            if type(module).__name__.endswith(("RMSNorm", "MLP")) and not hasattr(module, "experts"):
                # A norm's weight gives its width, which may be that of one head.
                width = len(getattr(module, "weight", ())) or self._config.hidden_size
                if (type(module), width) not in self._checked:
                    self._checked.add((type(module), width))
                    self._check_module(module, width)
                if not self.failed:
                    module.forward = _compile(module.forward)

    def compile_pick(self, temperature: float) -> Pick:
        compiled = _compile(pick)
        targets = torch.arange(ROWS, device=self._like.device) % self._config.vocab_size
        self._check(
            "log-softmax",
            (ROWS, self._config.vocab_size),
            lambda logits: compiled(logits, targets, temperature),
            lambda logits: pick(logits, targets, temperature),
            [],
        )
        return pick if self.failed else compiled

    def _check_module(self, original: nn.Module, width: int) -> None:
        module = deepcopy(original).to(self._like)
        weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
        name = type(module).__name__
        self._check(name, (1, ROWS, width), _compile(module.forward), module.forward, weights)

    @torch.enable_grad()
    def _check(
        self,
        name: str,
        shape: tuple[int, ...],
        fast: Callable[[Tensor], Tensor],
        plain: Callable[[Tensor], Tensor],
        weights: list[Tensor],
    ) -> None:
        def with_gradients(function: Callable[[Tensor], Tensor]) -> list[Tensor]:
            given = random_tensors(self._like, shape)[0].requires_grad_()
            output = function(given)
            upstream = random_tensors(output, output.shape)[0].flip(-1)
            return [output.detach(), *torch.autograd.grad(output, [given, *weights], upstream)]

        if not self.failed:
            run_fast, run_plain = partial(with_gradients, fast), partial(with_gradients, plain)
            self.failed = bool(self_check(f"The compiled {name}", self._like, run_fast, run_plain))
