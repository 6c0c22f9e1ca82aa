"""LoRA adapters for the embedded engine.

They are applied beside the base weights. Merged into bfloat16, a small update would be rounded away.
"""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from rollout.model.weights.adapters import check_plain_lora
from rollout.model.weights.files import ADAPTER_WEIGHTS

Adapter = dict[nn.Module, tuple[Tensor, Tensor, float]]
"""For each adapted layer: A as [rank, inputs], B as [outputs, rank], and the scale of their product."""


def read_adapter(folder: str, config: dict[str, Any], model: Any) -> Adapter:
    check_plain_lora(config)
    tensors, adapter = load_file(Path(folder) / ADAPTER_WEIGHTS), {}
    for layer in {key.rpartition(".lora_")[0] for key in tensors}:
        down, up = (tensors.pop(f"{layer}.lora_{half}.weight").to(model.dtype) for half in "AB")
        module = model.get_submodule(layer.removeprefix("base_model.model."))
        adapter[module] = (down, up, config["lora_alpha"] / config["r"])
    if tensors:
        raise ValueError(f"{next(iter(tensors))} is not part of plain LoRA")
    return adapter


def halves(adapter: Adapter, model: Any) -> dict[str, Tensor]:
    """Each layer's A and B, under their names in an adapter's file."""
    return {
        f"base_model.model.{name}.lora_{half}.weight": tensor
        for name, module in model.named_modules()
        for half, tensor in zip("AB", adapter[module][:2] if module in adapter else (), strict=False)
    }


class Attached:
    """An adapter that forward hooks add to the output of its layers."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self.layers = {
            module: (down.to(device), up.to(device), scale) for module, (down, up, scale) in adapter.items()
        }
        self._hooks = [
            module.register_forward_hook(partial(_add, *lora)) for module, lora in self.layers.items()
        ]

    def overwrite(self, adapter: Adapter) -> bool:
        """Take the values of `adapter` in place. False, with nothing changed, if it has another shape."""
        if _shape(adapter) != _shape(self.layers):
            return False
        for module, (down, up, _) in self.layers.items():
            down.copy_(adapter[module][0])
            up.copy_(adapter[module][1])
        return True

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _shape(adapter: Adapter) -> dict[nn.Module, tuple[int, float]]:
    """Each layer's rank and scale."""
    return {module: (len(down), scale) for module, (down, _, scale) in adapter.items()}


def _add(
    down: Tensor, up: Tensor, scale: float, _: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    return output.add_(linear(linear(inputs[0], down), up), alpha=scale)
