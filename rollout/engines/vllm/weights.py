"""A vLLM model's weights, inside one of its workers: loading them, patching them and reading them back.

After loading, vLLM packs some weights for their kernels: all linear layers on most CPUs, and experts on some GPUs.
A packed weight can be neither patched nor loaded into, so we keep an unpacked copy of it on the host. Every
load or patch goes into the unpacked weights, and then each layer is packed again by vLLM's own code.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from rollout.model.weights.files import weight_files
from rollout.model.weights.layout import Layout, Trace
from rollout.model.weights.memory import Check, Write, write


class ModelWeights:
    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        # Each weight's layer, and its name in that layer. A tied weight has a slot for each of its layers.
        self._slots: dict[str, tuple[Any, str]] = {
            f"{name}.{leaf}".lstrip("."): (layer, leaf)
            for name, layer in model.named_modules()
            for leaf, weight in layer._parameters.items()
            if weight is not None
        }
        self._unpacked: dict[nn.Module, dict[str, Tensor]] = {layer: {} for layer in model.modules()}
        self._knows_packed = False
        # With no head of its own, a model multiplies by its embeddings.
        has_head = any(isinstance(layer, ParallelLMHead) for layer in model.modules())
        self._linear = (LinearBase, ParallelLMHead if has_head else VocabParallelEmbedding)
        for layer, leaf in self._slots.values():
            # vLLM remembers each weight's shape and dtype from before packing, as a tensor on the meta device.
            as_built = get_layerwise_info(layer).restore_metadata[0].get(leaf)
            now = layer._parameters[leaf]
            if as_built is not None and (as_built.shape, as_built.dtype) != (now.shape, now.dtype):
                empty = torch.zeros(as_built.shape, dtype=as_built.dtype, device="cpu")
                self._unpacked[layer][leaf] = restore_layer_refs(_like(as_built, empty), layer)

    def load(self, folder: str) -> Layout:
        """Load a whole version. Returns where vLLM's loader put each of the checkpoint's values."""
        trace, packed = Trace(), {layer: dict(layer._parameters) for layer in self._unpacked}
        try:
            for layer, unpacked in self._unpacked.items():
                layer._parameters.update(unpacked)  # type: ignore[arg-type]
            with set_current_vllm_config(self._config), trace:
                self._model.load_weights(
                    (name, trace.source(name, tensor)) for name, tensor in _tensors(folder)
                )
        finally:
            for layer, weights in packed.items():
                layer._parameters.update(weights)
        layout = trace.layout({name: self._plain(name) for name in self._slots})
        self._pack_all()
        return layout

    def patch(self, writes: list[Write]) -> None:
        write(writes, self._plain)
        self._pack_all()

    def read(self, check: Check) -> Tensor:
        """A linear layer is read by running its kernel, and another weight from the tensor that its kernel is given."""
        (layer, leaf), plain = self._slots[check.name], self._plain(check.name)
        if isinstance(layer, self._linear) and leaf == "weight" and plain.ndim == 2:
            return check.read_through(partial(layer.quant_method.apply, layer), plain.dtype, self._device)
        found, in_use = check.read_from(plain), layer._parameters[leaf]
        # Packed experts cannot be read by position. They must hold the unpacked copy's values, in any order.
        return found if in_use is plain or _same_values(in_use, plain) else found * torch.nan

    def _plain(self, name: str) -> Tensor:
        layer, leaf = self._slots[name]
        return self._unpacked[layer].get(leaf, layer._parameters[leaf])

    def _pack_all(self) -> None:
        with set_current_vllm_config(self._config):
            for layer in self._unpacked:
                if isinstance(getattr(layer, "quant_method", None), QuantizeMethodBase):
                    self._pack(layer)
            for attention in filter(is_deferred_attention_layer, self._unpacked):
                attention.process_weights_after_loading(self._config.model_config.dtype)
        self._knows_packed = True

    def _pack(self, layer: Any) -> None:
        unpacked, in_use = self._unpacked[layer], dict(layer._parameters)
        # Packing can keep a weight's shape. So the first time, we find the packed weights by comparing values.
        before = {
            leaf: _like(weight, weight.data.to("cpu", copy=True))
            for leaf, weight in in_use.items()
            if not self._knows_packed and weight is not None and leaf not in unpacked
        }
        for leaf, weight in unpacked.items():
            layer._parameters[leaf] = _like(weight, weight.data.to(self._device))
        if self._device.type == "cpu" and hasattr(layer.quant_method, "moe_kernel"):
            # On a CPU, vLLM packs the experts only when it makes their kernel.
            layer.quant_method.moe_kernel = None
        layer.quant_method.process_weights_after_loading(layer)
        for leaf, weight in before.items():
            if not torch.equal(weight, layer._parameters[leaf].to(weight)):
                unpacked[leaf] = weight
        # CUDA graphs read the weights at fixed addresses, so the packed values go into the tensors already in use.
        for leaf in unpacked if self._device.type != "cpu" else ():
            in_use[leaf].data.copy_(layer._parameters[leaf])
            layer._parameters[leaf] = in_use[leaf]


def refresh_head(model: Any) -> None:
    """Pack the output head again after vLLM's own reload.

    On a CPU the head computes with a packed copy of its weights, which that reload skips if they are tied.
    """
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)


def _tensors(folder: str) -> Iterator[tuple[str, Tensor]]:
    for path in weight_files(Path(folder)):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def _like(parameter: Tensor, data: Tensor) -> Tensor:
    """`data` with the class and attributes of one of vLLM's parameters, which tell its loader how to fill it."""
    data.__class__, data.__dict__ = type(parameter), dict(parameter.__dict__)
    return data


def _same_values(packed: Tensor, plain: Tensor) -> bool:
    """Whether both tensors hold each bit pattern equally often. Zeros do not count, since packing pads with them."""
    counts = torch.zeros(2**16, dtype=torch.long)
    for sign, tensor in ((1, packed), (-1, plain)):
        for part in tensor.data.flatten().split(2**24):
            bits = part.to(packed.device, plain.dtype).view(torch.int16).int() & 0xFFFF
            counts += sign * bits.bincount(minlength=2**16).cpu()
    return not counts[1:].any()
