"""One forward pass of the embedded engine: it stores the new tokens' KV, and samples."""

from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.engines.base import Request
from rollout.engines.embedded.cuda_graphs import Capture, DecodeGraphs, cuda_capture
from rollout.engines.embedded.images import reaches_an_image, with_images
from rollout.engines.embedded.kv_store import KVStore
from rollout.engines.embedded.paged_attention import PagedAttention, check_paged
from rollout.engines.embedded.sampler import Draw, sample
from rollout.engines.embedded.scheduler import Job, Work
from rollout.engines.embedded.tiled_attention import TiledCacheAttention
from rollout.model.devices import to_device
from rollout.model.models import AttentionBackend, AttentionSurvey, head_logits, hidden_states


def capture_for(model: Any) -> Capture | None:
    """None where CUDA graphs cannot be recorded.

    A mixture of experts copies its token counts to the host, which a graph cannot do. Only in bfloat16 on
    Hopper or newer do they stay on the device.
    """
    if model.device.type != "cuda":
        return None
    on_device = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(model.device) >= (9, 0)
    return cuda_capture() if on_device or not any(hasattr(m, "experts") for m in model.modules()) else None


class ModelRunner:
    """A KV store of `slots` tokens, and the fastest way to run a model over it that passes its self-checks."""

    def __init__(self, survey: AttentionSurvey, slots: int, max_context: int, *, fused: bool) -> None:
        fused &= all(layer.sinks is None for layer, _, _ in survey.layers)  # the paged kernel has none
        failures = (check_paged(*kind) for kind in survey.kinds() if fused)
        self.warning = next(filter(None, failures), "")
        self.fused = fused and not self.warning
        self._slots = slots
        self._max_context = max_context
        self._store = KVStore(slots + 1)  # the last one is for a graph's padding
        self.model: Any = None
        self._graphs: DecodeGraphs | None = None

    def use(self, model: Any) -> None:
        """Call it whenever the model or its adapter is replaced, and not merely overwritten in place."""
        self.model, self._graphs = model, None
        if self.fused and (capture := capture_for(model)):
            self._graphs = DecodeGraphs(model, self._store, self._slots, self._max_context, capture)

    def release(self) -> None:
        """Free the KV store and the graphs. Call `use` before the next step."""
        self._store, self._graphs = KVStore(self._slots + 1), None

    def step(self, work: list[Work], sampling: list[Job]) -> list[Draw]:
        """The next token of each job in `sampling`."""
        hidden, rows = self._compute(work, self._store)
        return sample(self.model, hidden, rows, sampling) if sampling else []

    def score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token after the first, from a KV store of its own."""
        job = Job(Request(tokens=tokens[:-1], max_tokens=0))
        job.slots = array("q", range(len(job.tokens)))
        hidden, _ = self._compute([Work(job, len(job.slots))], KVStore(len(job.slots)))
        logprobs = head_logits(self.model, hidden).float().log_softmax(-1)
        return logprobs[range(len(job.slots)), tokens[1:]].tolist()

    def _compute(self, work: list[Work], store: KVStore) -> tuple[Tensor, dict[int, int]]:
        """Returns [new tokens, hidden size], and the row of each new slot in that."""
        if not self.fused:
            work = sorted(work, key=lambda item: item.job.slots.tobytes())  # shared prefixes side by side
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for item in work:
            new, shift = item.new, item.job.shift
            tokens += item.job.tokens[new.start : new.stop]
            positions += range(new.start + shift, new.stop + shift)
            slots += item.job.slots[new.start :]
        inputs, rows = np.array([tokens, positions, slots]), {slot: row for row, slot in enumerate(slots)}
        paths = [(item.job.slots, item.count) for item in work]

        has_images = any(map(reaches_an_image, work))
        if self._graphs and store is self._store and len(tokens) == len(work) and not has_images:
            hidden = self._graphs.run(inputs, paths)
            if self._graphs.failure:
                self.warning, self._graphs = self._graphs.failure, None
            return hidden, rows
        given = to_device(inputs, self.model.device)
        if self.fused:
            backend: AttentionBackend = PagedAttention.of(paths, given[2], store)
        else:
            backend = TiledCacheAttention(work, given[2], store)
        laid = with_images(self.model, given[0], work) if has_images else None
        return hidden_states(self.model, given[0], given[1], backend, with_images=laid), rows
