"""Tunes the C allocator and the garbage collector for a process that runs a model."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's


def _computes_on_gpu() -> bool:
    """Without a driver there is no need to import torch, which takes seconds."""
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return False
    import torch

    return torch.cuda.is_available()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Call it before any thread starts.

    By default each large tensor is mapped afresh and faulted in page by page, which takes about a
    quarter of a training step. With a GPU it does nothing: the few large blocks on the host are weights on
    their way to disk, and the threads that feed the GPU would queue for the one arena.
    """
    if platform.libc_ver()[0] == "glibc" and not _computes_on_gpu():
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            mallopt(parameter, value)


def return_freed_memory() -> None:
    """Give the heap's free pages back to the system. Call it now and then, since they must be faulted in again.

    A small object that lives long can land in the block that a large tensor has just freed. The next such tensor
    then no longer fits there, so without this the process would grow from step to step.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def importing_model_libraries() -> Iterator[None]:
    """Keeps the garbage collector off the objects that importing torch and transformers creates.

    They live as long as the process, and going through them costs seconds: during the import, and as
    pauses afterwards. Whatever else exists by then is not collected before exit either. So this does nothing once
    transformers is loaded, since a user's script may hold models by then.
    """
    if "transformers" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or a file that the user's code left open would lose its buffer
