"""LoRA adapters for the embedded engine.

They are applied beside the base weights. Merged into bfloat16, a small update would be rounded away.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from rollout.weights.files import ADAPTER_WEIGHTS

Adapter = dict[nn.Module, tuple[Tensor, Tensor, float]]
"""For each adapted layer: its matrices A and B, and the scale of their product."""


def read_adapter(folder: str, config: dict[str, Any], model: Any) -> Adapter:
    if any(config.get(option) for option in ("use_rslora", "alpha_pattern")):
        raise ValueError("only plain LoRA is supported")
    tensors, adapter = load_file(Path(folder) / ADAPTER_WEIGHTS), {}
    for layer in {key.rpartition(".lora_")[0] for key in tensors}:
        down, up = (tensors.pop(f"{layer}.lora_{half}.weight").to(model.dtype) for half in "AB")
        module = model.get_submodule(layer.removeprefix("base_model.model."))
        adapter[module] = (down, up, config["lora_alpha"] / config["r"])
    if tensors:
        raise ValueError(f"{next(iter(tensors))} is not part of plain LoRA")
    return adapter


def attach(adapter: Adapter, device: Any) -> list[Callable[[], None]]:
    """Returns the functions that take it off again."""
    return [
        module.register_forward_hook(partial(_add, down.to(device), up.to(device), scale)).remove
        for module, (down, up, scale) in adapter.items()
    ]


def _add(
    down: Tensor, up: Tensor, scale: float, _: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    return output.add_(linear(linear(inputs[0], down), up), alpha=scale)
