"""A simulated GPU for a CPU build of torch. Its tensors are on `cuda:0`, and the CPU computes them.

    python -m tests.support.simulated_gpu -m pytest -m gpu tests/gpu
    python -m tests.support.simulated_gpu -m trainer.main

Like a real GPU, it refuses to mix devices and it runs out of memory. It also lists the places where the host
would wait for a real one:

    with simulated_gpu.waits() as seen:
        loss.item()
    assert [wait.kind for wait in seen] == ["item"]

card.py lists the variables that describe the card. The simulator has no real kernels, compiler, random
generators or NCCL. Every operator finishes at once, so it cannot show a race between streams. Each process
counts only its own memory, and keeps its tensors on the first card that it can see.
"""

from tests.support.simulated_gpu.activation import is_active
from tests.support.simulated_gpu.waiting import Wait, waits

__all__ = ["Wait", "is_active", "waits"]
