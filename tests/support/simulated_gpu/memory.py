"""The bytes that this process holds on the card, under the names that torch.cuda has for them.

shim.cpp does the counting. There is no cache of freed blocks, so what is reserved is what is allocated. The
scratch memory inside an operator is not counted, and neither is what CUDA itself takes for a process.
"""

import torch

from tests.support.simulated_gpu import card, shim

_fraction = 1.0


def _index(device):
    return device if isinstance(device, int) else torch.device(device or "cuda").index or 0


def memory_allocated(device=None):
    return 0 if _index(device) else shim.library.allocated()


def max_memory_allocated(device=None):
    return 0 if _index(device) else shim.library.peak()


def reset_peak_memory_stats(device=None):
    shim.library.reset_peak()


def device_memory_used(device=None):
    return card.taken_bytes(_index(device)) + memory_allocated(device)


def mem_get_info(device=None):
    return card.total_bytes() - device_memory_used(device), card.total_bytes()


def get_per_process_memory_fraction(device=None):
    return _fraction


def set_per_process_memory_fraction(fraction, device=None):
    global _fraction
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _fraction = fraction


def claim(target, host):
    """Moves the memory of the CPU tensor `host` to the card, as that of `target`, unless there is no room for it."""
    held = shim.library.allocated()
    wanted = shim.library.bytes_to_claim(host._cdata)
    if wanted:
        total = card.total_bytes()
        allowed = min(int(_fraction * total), total - card.taken_bytes(0))
        if held + wanted > allowed:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {wanted:,} bytes, with {held:,} of {allowed:,} in use."
            )
    shim.library.view_on_gpu(target._cdata, host._cdata)
