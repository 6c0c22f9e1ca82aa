"""Which device and kernels a process computes with, and the check that a fast path must pass there."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.settings import Kernels

log = logging.getLogger(__name__)

GB = 2**30

# The largest error that counts as rounding, relative to the size of the right result.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def uses_fused_kernels(kernels: Kernels, device: torch.device) -> bool:
    return kernels == "fused" or (kernels == "auto" and device.type != "cpu")


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy without waiting for the GPU. A copy from ordinary memory would wait for all queued work."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())  # another rank's is read-only
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def random_tensors(like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    """Inputs for a self-check, on the device and in the dtype of `like`. They use none of the run's seed."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tuple(shape), generator=generator).to(like) for shape in shapes]


def self_check(
    name: str, like: Tensor, fast: Callable[[], Sequence[Tensor]], plain: Callable[[], Sequence[Tensor]]
) -> str | None:
    """Compare a fast path with the plain computation, to the precision of `like`.

    Returns None if they agree. Otherwise it logs and returns a warning, and the caller must not use the path.
    """
    if like.is_meta:  # such tensors have no values, and are only used to count operators
        return None
    try:
        for ours, right in zip(fast(), plain(), strict=True):
            error, size = float((ours.float() - right.float()).norm()), float(right.float().norm())
            if not error <= _TOLERANCE[like.dtype] * size:
                reason = f"its result is off by {error / max(size, 1e-30):.2g} of the plain one"
                break
        else:
            return None
    except Exception as failure:  # compilers and drivers each have errors of their own
        reason = f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
    warning = f"{name} failed its self-check on {like.device}, so a slower, portable path is used ({reason})"
    log.warning(warning)
    return warning
