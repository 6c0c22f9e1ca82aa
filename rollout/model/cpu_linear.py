"""Float32 linear layers through oneDNN, on x86 CPUs.

PyTorch's default there is MKL, which leaves AVX-512 unused on AMD processors and lays the weights
out again on every call. Decoding multiplies few rows at a time, so that second cost dominates it.
"""

import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# A kernel is compiled and cached for each number of rows. The default of 1,024 takes hundreds of MB.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ weight.T + bias, for rows [..., inputs] and a weight [outputs, inputs]."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _multiply(rows, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        gradient = gradients[0].reshape(-1, len(weight))
        for_rows, for_weight, for_bias = context.needs_input_grad
        return (
            _multiply(gradient, weight.T).view_as(rows) if for_rows else None,
            _multiply(gradient.T, rows.reshape(len(gradient), -1).T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _trainable(layer: nn.Linear, rows: Tensor) -> Tensor:
    result: Tensor = _Linear.apply(rows, layer.weight, layer.bias)
    return result


def _layers(model: nn.Module) -> list[nn.Linear]:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return []
    linear = (module for module in model.modules() if type(module) is nn.Linear)
    return [layer for layer in linear if layer.weight.is_cpu and layer.weight.dtype == torch.float32]


def speed_up_training(model: nn.Module) -> None:
    """For many rows oneDNN is faster only where MKL leaves AVX-512 unused, which is on AMD processors."""
    cpuinfo = Path("/proc/cpuinfo")
    amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    if amd and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in _layers(model):
            layer.forward = partial(_trainable, layer)  # type: ignore[method-assign]


def speed_up_inference(model: nn.Module) -> None:
    """Lay each weight out once. The model can then be neither trained nor saved."""
    for layer in _layers(model):
        reordered = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
        layer.forward = partial(_multiply, weight=reordered, bias=layer.bias)  # type: ignore[method-assign]
        del layer.weight
