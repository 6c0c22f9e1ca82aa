"""Faults planted in how real engines load weights. `python -m tests.support.planted` is such a vLLM server.

A fault is named in a file, so that a test can switch it on in a running server. It strikes at every load, the
repair included, except for "half a patch", which a whole load makes good. An engine that is "one behind"
keeps loading the version before the one asked for.
"""

import dataclasses
import os
from pathlib import Path

import msgspec
from torch import nn

from rollout import vllm_server
from rollout.engines.vllm.extension import Extension, RankSync
from rollout.model.weights.files import read_manifest
from rollout.model.weights.memory import prepare_writes
from rollout.model.weights.mirror import Mirror

FILE = "SALTSTREAM_TEST_FAULT"


def _before(path):
    return str(Path(path).with_name(read_manifest(Path(path)).previous))


def _halved(writes):
    return [(name, at[: len(at) // 2], values[: len(at) // 2]) for name, at, values in writes]


class Planted:
    """Mixed into the embedded engine."""

    fault = None

    def _stage(self, update, whole):
        staged = super()._stage(update, whole)
        if self.fault == "one behind":
            behind = super()._stage(msgspec.structs.replace(update, path=_before(update.path)), whole)
            return dataclasses.replace(behind, proof=staged.proof)
        return staged

    def _load(self, staged):
        if self.fault in ("frozen", "stale adapter"):
            return
        if self.fault == "half a patch":
            staged.writes[:] = _halved(staged.writes)
        name = {"stale layer": "model.layers.1.mlp.down_proj", "stale head": "lm_head"}.get(self.fault)
        old = name and self._model.get_submodule(name).weight.clone()
        super()._load(staged)
        if name:
            self._model.get_submodule(name).weight = nn.Parameter(old)


def _frozen_kernel(layer):
    """Goes on computing with the layer's present weights, also on a CPU where vLLM makes no packed copy of them."""
    kernel, weight = layer.cpu_linear, layer.weight.data.clone()
    return lambda inputs, _weight, bias: kernel(inputs, weight, bias)


class PlantedRank(RankSync):
    """Only the last rank is at fault. A stale layer or head has the right parameters, but computes with an old copy."""

    @property
    def fault(self):
        from vllm.distributed import get_world_group

        return Path(os.environ[FILE]).read_text() if get_world_group().is_last_rank else ""

    def _prepare(self, version, prove):
        prepared = super()._prepare(version, prove)
        if self.fault == "one behind" and version.patches:
            self.mirror, self.behind = Mirror(), _before(version.newest)
            prepared.writes = prepare_writes(version.patches[:-1], self._layout)
        elif self.fault == "one behind":
            prepared.whole = self.mirror.fetch(self.behind).whole
        return prepared

    def load(self):
        fault = self.fault
        prepared, layers = self._prepared.result(), self._model.named_modules()
        if fault == "half a patch":
            prepared.writes = _halved(prepared.writes)

        suffix = {"stale layer": "layers.1.mlp.down_proj", "stale head": "lm_head", "frozen": ""}.get(fault)
        stale = [
            (layer, _frozen_kernel(layer))
            for name, layer in layers
            if suffix is not None
            and name.removesuffix(".base_layer").endswith(suffix)
            and hasattr(layer, "cpu_linear")
        ]
        adapter = [
            (tensor, tensor.clone())
            for layer in self._model.modules()
            for tensor in getattr(layer, "lora_b_stacked", ())
            if fault == "stale adapter"
        ]
        super().load()
        for layer, kernel in stale:
            layer.cpu_linear = kernel
        for tensor, old in adapter:
            tensor.copy_(old)
        if fault == "fails half-way":
            raise MemoryError("planted")


class PlantedExtension(Extension):
    saltstream_sync = PlantedRank


if __name__ == "__main__":
    vllm_server.FLAGS += ["--worker-extension-cls", "tests.support.planted.PlantedExtension"]
    vllm_server.main()
