"""A Hugging Face model's weights under the names that a given checkpoint has for them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollout.model.weights.files import weight_files

Tensors = dict[str, Tensor]


def stored_tensors(folder: Path) -> Tensors:
    """The tensors in a folder's safetensors files, if it has any. They are mapped into memory, and not read."""
    tensors: Tensors = {}
    for path in filter(Path.exists, weight_files(folder)):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return tensors


def as_stored(model: Any, stored: Collection[str], weights: Tensors) -> Tensors:
    """Some of the model's `weights`, as a checkpoint with the tensor names in `stored` has them.

    Transformers first undoes what it did in loading, such as stacking experts. If `stored` is empty, that is the
    result. Otherwise only the names in `stored` are kept, because a checkpoint may store a tied weight under either
    name or both. It may also leave out the base model's prefix, as GPT-2's does.
    """
    saved: Tensors = revert_weight_conversion(model, weights)
    if not stored:
        return saved
    prefix = f"{model.base_model_prefix}."
    return {
        own: tensor
        for name, tensor in saved.items()
        for own in (name, name.removeprefix(prefix))
        if own in stored
    }
