"""Compiles the parts of a pass that are bound by memory traffic: norms, gated MLPs and the log-softmax.

Code is compiled only inside a self-check. The check's input is laid out like a real one, and is about as long, because
the compiler tunes its kernels for the first length that it sees. That code then serves all layers and all lengths.
A call that it does not fit runs uncompiled. Attention stays outside, so no attention backend is traced.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.model.devices import random_tensors, self_check
from trainer.prefix_tree.head import FEW_LOGITS, Pick, pick
from trainer.prefix_tree.packing import Tree, tree_of

LONGEST_CHECK = 4096  # in tokens. Longer passes get the same kernels
# An odd number of branches of this length is no model's width, which would be compiled as a special case.
BRANCH = 17


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Mixed-order reductions are chosen by length, so one kernel would not serve all lengths.
    compiled = torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})
    # One norm's code has variants by width, by rank, and with and without gradients. The default limit is 8.
    return torch._dynamo.config.patch(recompile_limit=32)(compiled)  # type: ignore[no-any-return]


def _as_checked(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It uses the code that the checks have compiled, and compiles no more."""
    return torch.compiler.set_stance("eager_on_recompile")(_compile(function))  # type: ignore[no-any-return]


class Compiler:
    """Each kind of module is checked once. After a failure nothing is compiled."""

    def __init__(self, device: torch.device, dtype: torch.dtype, vocabulary: int, pass_tokens: int) -> None:
        self.failed = False
        self._like = torch.empty(0, device=device, dtype=dtype)
        self._vocabulary = vocabulary
        self._branches = min(pass_tokens, LONGEST_CHECK) // BRANCH | 1

    def compile_blocks(self, blocks: list[nn.Module], run_pass: Callable[[Tree], object]) -> None:
        """A pass shows what each module is given. The checks run inside it, where sharded weights are whole."""
        checked: set[object] = set()
        reached: set[nn.Module] = set()

        def check_first_of_its_kind(
            module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]
        ) -> None:
            if len(inputs) != 1 or options:
                return
            reached.add(module)
            weights = tuple((weight.shape, weight.requires_grad) for weight in module.parameters())
            if (kind := (type(module), weights, inputs[0].shape, inputs[0].stride())) not in checked:
                checked.add(kind)
                self._check_module(deepcopy(module), inputs[0])

        hooks = [
            module.register_forward_pre_hook(check_first_of_its_kind, with_kwargs=True)
            for block in blocks
            for module in block.modules()
            if type(module).__name__.endswith(("RMSNorm", "MLP")) and not hasattr(module, "experts")
        ]
        with torch.no_grad():
            run_pass(tree_of(*([token % self._vocabulary] * (BRANCH + 1) for token in range(self._branches))))
        for hook in hooks:
            hook.remove()
        for module in () if self.failed else reached:
            module.forward = _as_checked(module.forward)

    def compile_pick(self, temperature: float) -> Pick:
        rows, compiled = min(self._branches * BRANCH, FEW_LOGITS // self._vocabulary) | 1, _compile(pick)
        targets = torch.arange(rows, device=self._like.device) % self._vocabulary
        self._check(
            "log-softmax",
            self._like.new_empty(rows, self._vocabulary),
            lambda logits: compiled(logits, targets, temperature),
            lambda logits: pick(logits, targets, temperature),
            [],
        )
        return pick if self.failed else _as_checked(pick)

    def _check_module(self, module: nn.Module, example: Tensor) -> None:
        weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
        self._check(type(module).__name__, example, _compile(module.forward), module.forward, weights)

    def _check(
        self,
        name: str,
        example: Tensor,
        fast: Callable[[Tensor], Tensor],
        plain: Callable[[Tensor], Tensor],
        weights: list[Tensor],
    ) -> None:
        def results(function: Callable[[Tensor], Tensor]) -> list[Tensor]:
            given = example.new_empty_strided(example.shape, example.stride())
            given.copy_(random_tensors(example, example.shape)[0])
            with torch.no_grad():
                without_gradients = function(given)
            with torch.enable_grad():
                output = function(given.requires_grad_())
                upstream = random_tensors(output, output.shape)[0].flip(-1)
                gradients = torch.autograd.grad(output, [given, *weights], upstream)
            return [without_gradients, output.detach(), *gradients]

        if not self.failed:
            run_fast, run_plain = partial(results, fast), partial(results, plain)
            self.failed = bool(self_check(f"The compiled {name}", self._like, run_fast, run_plain))
