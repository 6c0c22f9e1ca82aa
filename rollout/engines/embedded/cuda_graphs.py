"""CUDA graphs for decode steps, which are otherwise bound by launching a thousand small kernels.

A graph repeats the same kernels on the same memory. So inputs are copied into fixed tensors, weights are
updated in place, and a step is padded to the next size that has a graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engines.embedded.kv_store import KVStore
from rollout.engines.embedded.paged_attention import PagedAttention, Paths, lay_out
from rollout.engines.embedded.scheduler import GPU_LIMITS
from rollout.model.devices import self_check, to_device
from rollout.model.models import hidden_states

SIZES = (8, 16, 32, 64, 128, 192, 256, 384, GPU_LIMITS.requests)

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]
"""Records a step, and returns a function that replays it."""


@cache
def _recording_stream() -> Any:
    """One for the whole process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


def cuda_capture() -> Capture:
    # Only one graph runs at a time, so they can share memory. For that they must be recorded on one stream.
    pool, stream = torch.cuda.graph_pool_handle(), _recording_stream()

    def capture(step: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # which also restores the usual stream if recording fails
            step()  # compiles kernels and allocates the KV store, neither of which can be recorded
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class DecodeGraphs:
    """A graph for each of SIZES, recorded on first use. Padding rows write their KV to the unused `spare_slot`."""

    def __init__(
        self, model: Any, store: KVStore, spare_slot: int, max_context: int, capture: Capture
    ) -> None:
        self.failure: str | None = None  # once it is set, the graphs must not be used again
        self._model = model
        self._store = store
        self._spare_slot = spare_slot
        self._capture = capture
        self._replays: dict[int, Forward] = {}
        self._inputs = torch.zeros(3, SIZES[-1], dtype=torch.long, device=model.device)
        self._table = self._inputs.new_zeros(SIZES[-1] * max_context, dtype=torch.int32)
        self._blocks = self._table.new_zeros(SIZES[-1], 4)

    def run(self, inputs: NDArray[np.int64], paths: Paths) -> Tensor:
        """`inputs` is [3, requests]: tokens, positions and slots. Returns [requests, hidden size]."""
        size = next(size for size in SIZES if size >= len(paths))
        if size in self._replays:
            self._fill(size, inputs, paths)
            return self._replays[size]()[: len(paths)]

        def record_and_replay() -> list[Tensor]:
            self._fill(size, inputs[:, :0], [])  # record on padding, so the check catches baked-in inputs
            self._replays[size] = self._capture(lambda: self._step(size))
            return [self.run(inputs, paths).clone()]

        def plain() -> list[Tensor]:
            self._fill(size, inputs, paths)
            return [self._step(size)[: len(paths)]]

        like = self._inputs.new_empty(0, dtype=self._model.dtype)
        self.failure = self_check("The engine's CUDA graph", like, record_and_replay, plain)
        return plain()[0]  # which also overwrites any KV that a faulty graph stored

    def _fill(self, size: int, inputs: NDArray[np.int64], paths: Paths) -> None:
        padding = size - len(paths)
        table, blocks, _ = lay_out([*paths, *[([self._spare_slot], 1)] * padding])
        padded = np.concatenate([inputs, np.tile([[0], [0], [self._spare_slot]], padding)], axis=1)
        for fixed, array in (
            (self._inputs[:, :size], padded),
            (self._table[: len(table)], table),
            (self._blocks[:size], blocks),
        ):
            fixed.copy_(to_device(array, fixed.device))

    def _step(self, size: int) -> Tensor:
        tokens, positions, slots = self._inputs[:, :size]
        backend = PagedAttention(self._store, slots, self._table, self._blocks[:size], 1)
        return hidden_states(self._model, tokens, positions, backend)
