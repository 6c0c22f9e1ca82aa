"""The embedded engine's images: each is encoded once, and laid into whichever passes compute its tokens."""

from collections import OrderedDict
from typing import Any

import numpy as np
from torch import Tensor

from rollout.engines.embedded.scheduler import Work
from rollout.model.tower import Encoded, Tower, lay_in, positions_of

CACHE_BYTES = 2**29  # on the host. A request keeps its own images alive, however large they are


class EncoderCache:
    """It needs neither salt nor flush, since the tower's weights never change."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._recent: OrderedDict[str, Encoded] = OrderedDict()
        self._bytes = 0

    def get(self, name: str) -> Encoded | None:
        if name in self._recent:
            self._recent.move_to_end(name)
        return self._recent.get(name)

    def add(self, name: str, image: Encoded) -> None:
        self._recent[name] = image
        self._bytes += image.features.nbytes
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1].features.nbytes


def reaches_an_image(item: Work) -> bool:
    """Whether the work has tokens from before the end of its request's last image."""
    return bool(item.job.spans) and item.new.start < item.job.spans[-1].end


def with_images(model: Any, tokens: Tensor, work: list[Work]) -> dict[str, Any]:
    """The language model's arguments for a pass over `tokens`, which are those of `work` in order."""
    positions, pieces, done = [], [], 0
    for item in work:
        job, new = item.job, item.new
        positions.append(positions_of(len(job.tokens), job.spans, job.images)[:, new.start : new.stop])
        for span in job.spans:
            inside = np.arange(max(span.start, new.start), min(span.end, new.stop))
            pieces.append((job.images[span.name], inside - span.start, inside - new.start + done))
        done += item.count
    axes = max(map(len, positions))
    joined = np.concatenate([np.broadcast_to(own, (axes, own.shape[1])) for own in positions], 1)
    return lay_in(model, tokens, joined, pieces)
