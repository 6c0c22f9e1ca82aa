"""A version made ready for the embedded engine while it generates, and how its weights are read back."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from buffer.errors import ConfigError
from rollout.engines.embedded.lora import Adapter, halves, read_adapter
from rollout.model.cpu_linear import speed_up_inference
from rollout.model.models import load_model, model_without_weights
from rollout.model.packed_check import why_length_matters
from rollout.model.recurrent import recurrent_layers
from rollout.model.weights.files import check_folder, is_adapter
from rollout.model.weights.layout import Layout, Trace, saved_layout
from rollout.model.weights.memory import Check, ReadBack, Write, prepare_writes
from rollout.model.weights.mirror import Fetched
from rollout.model.weights.naming import as_stored, stored_tensors
from rollout.model.weights.samples import sample_in
from rollout.settings import Dtype

# A layer adds its bias to what it reads out. Beside an input this large, the bias is rounded away.
LARGE = 2.0**100


def check_servable(config: Any) -> None:
    """What can be told from the config. The engine also tries the model itself, when it first loads it."""
    if recurrent_layers(model_without_weights(config)):
        raise cannot_serve("it has recurrent layers, such as linear attention")
    if reason := why_length_matters(config):
        raise cannot_serve(reason)


def cannot_serve(reason: str) -> ConfigError:
    return ConfigError(
        f"The embedded engine cannot serve this model: {reason}. Use vLLM (engine.devices or engine.urls)."
    )


@dataclass(frozen=True)
class Staged:
    id: str = ""  # of the version, if later ones can patch it
    model: Any = None  # None for patches, which go into the engine's own model
    layout: Layout | None = None  # from the checkpoint to the model's weights
    proof: ReadBack | None = None
    writes: list[Write] = field(default_factory=list)
    adapter: Adapter = field(default_factory=dict)
    base: str | None = None  # the name of the model under the adapter


@dataclass(frozen=True)
class Stager:
    dtype: Dtype
    reorder: bool  # lay float32 weights out for the CPU

    def stage(self, version: Fetched, serving: Staged, *, prove: bool) -> Staged:
        if not version.whole:
            assert serving.layout is not None
            sample = sample_in(version.newest, whole=False)
            writes = prepare_writes(version.patches, serving.layout)
            return Staged(
                version.id, None, serving.layout, ReadBack(sample, serving.layout, required=()), writes
            )
        config = check_folder(version.whole)
        sample = sample_in(version.whole) if prove else []
        if is_adapter(version.whole):
            base = config["base_model_name_or_path"]
            model = serving.model if base == serving.base else self._read(base)[0]
            adapter = read_adapter(version.whole, config, model)
            trace = Trace()
            layout = trace.layout({name: trace.source(name, h) for name, h in halves(adapter, model).items()})
            return Staged(model=model, proof=ReadBack(sample, layout), adapter=adapter, base=base)
        model, layout = self._read(version.whole)
        if self.dtype != "bfloat16":
            return Staged("", model, layout, ReadBack(sample, layout))
        # On a CPU the weights are mapped from their files, where a patch would have to copy each page.
        for weight in model.parameters() if self.reorder else ():
            weight.data = weight.data.clone()
        return Staged(version.id, model, layout, ReadBack(sample, layout))

    def _read(self, path: str) -> tuple[Any, Layout]:
        model = load_model(path, self.dtype, packed=True)
        weights = model.state_dict(keep_vars=True)
        stored = stored_tensors(Path(path)) if Path(path).is_dir() else {}
        layout = saved_layout(partial(as_stored, model, stored), weights).reversed()
        if self.reorder:
            speed_up_inference(model)
        return model, layout


def weight_named(model: Any, name: str) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    weight: Tensor = getattr(model.get_submodule(owner), leaf)
    return weight


def read_weight(model: Any, check: Check) -> Tensor:
    """A linear layer is read by running it. Any other weight is read from the tensor that its kernel is given."""
    owner, _, leaf = check.name.rpartition(".")
    module = model.get_submodule(owner)
    # Not every subclass: a router may be one, and return the experts that it chose.
    if type(module).forward is nn.Linear.forward and leaf == "weight":
        return check.read_through(partial(_without_bias, module), model.dtype, model.device)
    return check.read_from(getattr(module, leaf))


def _without_bias(layer: nn.Linear, rows: Tensor) -> Tensor:
    return layer.forward(rows) if layer.bias is None else layer.forward(rows * LARGE) / LARGE
