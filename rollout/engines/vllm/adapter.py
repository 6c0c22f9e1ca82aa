"""The run's LoRA adapter, inside one of vLLM's workers: loading it and reading it back."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name

from rollout.engines.vllm.api import ADAPTER, ADAPTER_ID
from rollout.model.weights.adapters import check_plain_lora
from rollout.model.weights.files import ADAPTER_CONFIG
from rollout.model.weights.layout import Trace
from rollout.model.weights.memory import ReadBack
from rollout.model.weights.patches import Named, Sparse


class LoadedAdapter:
    """Loads the adapter in `folder`. `sample` has some values from its files, for `read_back` to compare with."""

    def __init__(self, worker: Any, folder: str, sample: list[Named]) -> None:
        check_plain_lora(json.loads(Path(folder, ADAPTER_CONFIG).read_bytes()))
        loader = worker.model_runner.lora_manager
        self._manager = manager = loader._adapter_manager
        self._whole_model = worker.vllm_config.parallel_config.pipeline_parallel_size == 1
        adapter, trace = loader._load_adapter(LoRARequest(ADAPTER, ADAPTER_ID, folder)), Trace()
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        self._sample: list[Named] = []
        for name, (positions, values) in sample:
            layer, is_a = parse_fine_tuned_lora_name(name, mapper and mapper.get_rename_mapper())
            lora = adapter.loras[layer]
            half = trace.source(name, lora.lora_a if is_a else lora.lora_b)
            # vLLM stores the matrix B already multiplied by the adapter's scale.
            scaled = torch.from_numpy(values).to(half.dtype) * (1 if is_a else lora.scaling)
            self._sample.append((name, Sparse(positions, scaled.float().numpy())))
        if hasattr(manager.model, "get_language_model"):
            adapter.loras = _within_language_model(manager.model, adapter.loras)
        with trace:
            manager.remove_adapter(ADAPTER_ID)
            if len(manager) >= manager.capacity:
                manager.remove_oldest_adapter()
            manager.add_adapter(adapter)
            manager.activate_adapter(ADAPTER_ID)
        # If vLLM evicted the adapter, it would try to load it from the path in the requests, which is only a name.
        worker.pin_lora(ADAPTER_ID)
        self._layout = trace.layout(self._in_use())

    def read_back(self) -> list[str]:
        in_use, layout = self._in_use(), self._layout
        # vLLM drops the part of an adapter whose layer it does not know by that name, and says nothing.
        dropped = [name for name, _ in self._sample if self._whole_model and not layout.targets_of([name])]
        differences = ReadBack(self._sample, layout, required=()).run(lambda c: c.read_from(in_use[c.name]))
        return [f"{name} is applied to no layer" for name in dropped] + differences

    def _in_use(self) -> dict[str, Tensor]:
        """The tensors that the LoRA kernels are given. A fused layer has one for each of its parts."""
        return {
            f"{name}.{half}[{part}]": tensor
            for name, layer in self._manager.modules.items()
            for half in ("lora_a_stacked", "lora_b_stacked")
            for part, tensor in enumerate(getattr(layer, half, ()))
        }


def _within_language_model(model: Any, loras: dict[str, Any]) -> dict[str, Any]:
    """Add the language model's prefix to the names of the layers that lack it.

    Of a model that also takes images, the trainer may have loaded only the language model. It then says
    `model.layers.0` where vLLM says `language_model.model.layers.0`.
    """
    inner = model.get_language_model()
    prefix = next(name for name, module in model.named_modules() if module is inner)
    own_parts = dict(model.named_children())
    return {
        name if name.partition(".")[0] in own_parts else f"{prefix}.{name}": lora
        for name, lora in loras.items()
    }


class _NoHeadAdapter:
    def add_lora_logits(self, logits: Any, *_: object, **__: object) -> Any:
        return logits


def bypass_head_adapter(model: Any) -> None:
    """Switch off vLLM's LoRA on the output head, which our adapters never change.

    vLLM looks that adapter up with one index for each request. Prompt logprobs have a row for each token
    instead, so a probe in a batch with other requests would crash the engine.
    """
    for module in model.modules():
        if type(module).__name__ == "LogitsProcessorWithLoRA":
            if module.lora_b_stacked.any():
                raise ValueError("the adapter changes the output head, which is not supported")
            module.punica_wrapper = _NoHeadAdapter()
