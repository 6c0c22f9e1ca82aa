"""Layers that pass a state from token to token: linear attention, Mamba and short convolutions.

They take no mask, so in a packed list of tokens one sequence's state would run on into the next. Their calls are
therefore handed to a `Recurrence`, as those of attention are to a backend.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

Recurrence = Callable[[nn.Module, Tensor], Tensor]
"""Runs a recurrent layer on a packed list of tokens, [tokens, hidden size], and returns the same shape."""


def recurrent_layers(model: Any) -> list[nn.Module]:
    """Each of them has a convolution along the sequence, and a place in the model's cache."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def run_layer(layer: nn.Module, states: Tensor, cache: Any = None) -> Tensor:
    """The layer's own computation on [sequences, tokens, hidden size]. It goes on from `cache`, and updates it."""
    output: Tensor = type(layer).forward(layer, states, cache)
    return output


def accept_recurrence(layer: nn.Module) -> None:
    layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, hidden_states: Tensor, *args: object, **options: Any) -> Any:
    options.pop("backend", None)
    if recurrence := options.pop("recurrence", None):
        return recurrence(layer, hidden_states.squeeze(0))[None]
    return type(layer).forward(layer, hidden_states, *args, **options)
