"""Tunes the C allocator for a process that computes on the CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_LARGE_BLOCK = 8 * 2**20
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage"
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's


def _computes_on_gpu() -> bool:
    """Without a driver there is no need to import torch, which takes seconds."""
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return False
    import torch

    return torch.cuda.is_available()


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of all but the largest tensors. Call it before any thread starts.

    By default most tensors are mapped afresh and faulted in page by page, which takes about a quarter of a
    training step. The largest, such as logits, still are. On the heap, a small object that lives long can land
    in the block that one of them has just freed. The next one then no longer fits there, so the heap would grow
    from step to step. Huge pages make those mappings cheap.

    With a GPU it does nothing: the few large blocks on the host are weights on their way to disk, and the threads
    that feed the GPU would queue for the one arena.
    """
    if platform.libc_ver()[0] == "glibc" and not _computes_on_gpu():
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in (
            (_ARENA_MAX, 1),
            (_MMAP_THRESHOLD, _LARGE_BLOCK),
            (_TRIM_THRESHOLD, 2**31 - 1),
        ):
            mallopt(parameter, value)
        if os.path.exists(_HUGE_PAGES):
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch reads this at its first allocation
