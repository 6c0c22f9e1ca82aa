"""Trades time for memory."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recomputed(function: Any, *args: object, **options: object) -> Any:
    """Call `function` again in the backward pass, instead of storing its activations."""
    if not torch.is_grad_enabled():
        return function(*args, **options)
    return checkpoint(partial(function, **options), *args, use_reentrant=False, preserve_rng_state=False)


def recomputation(layers: bool | int) -> str:
    """A value of `trainer.activation_checkpointing`, in words."""
    return f"recomputation of {'every layer' if layers is True else f'{layers} of the layers'}"
