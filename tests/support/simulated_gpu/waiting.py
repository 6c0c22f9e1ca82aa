"""Lists the moments at which the host would wait for a real GPU. This module imports no torch."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.simulated_gpu.activation import is_active
from tests.support.simulated_gpu.shim import ROOT

_OUR_CODE = tuple(f"{ROOT / folder}/" for folder in ("trainer", "rollout", "benchmarks", "tests"))
_SIMULATOR = str(Path(__file__).parent)

# The list of each `waits` block that is open, by the list's id.
_watchers = {}
_forbidden = False


@dataclass(frozen=True)
class Wait:
    # "item", "to host", "to device", "mask", "cpu index", "synchronize", or an operator such as "nonzero".
    kind: str
    # The torch.cuda.Stream whose queued work the host waits for. None is all streams.
    stream: object
    # The innermost line of this project's code, such as "trainer/loop.py:52". It is "?" inside torch's backward pass.
    line: str
    # The name of the thread that waits.
    thread: str


@contextmanager
def waits():
    """Yields a list, which gains a Wait for each wait of any thread in this process."""
    assert is_active(), "only the simulated GPU counts waits"
    seen = []
    _watchers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]


def set_sync_debug_mode(mode):
    global _forbidden
    _forbidden = {"default": False, "error": True}[mode]


def note_wait(kind, stream):
    if _forbidden:
        raise RuntimeError(f"called a synchronizing CUDA operation ({kind})")
    if stream and stream.capturing:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({kind})")
    for seen in list(_watchers.values()):
        seen.append(Wait(kind, stream, _calling_line(), threading.current_thread().name))


def _calling_line():
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_OUR_CODE) and not file.startswith(_SIMULATOR):
            return f"{Path(file).relative_to(ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"
