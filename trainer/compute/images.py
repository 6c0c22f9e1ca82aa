"""One rank's images for a step. Each is encoded once, for every tree and model that needs it."""

from typing import Any

import numpy as np
from torch import Tensor

from rollout.model.tower import Encoded, Tower, check_tokens, lay_in, positions_of
from trainer.prefix_tree.packing import Indices, Tree


class StepImages:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._encoded: dict[str, Encoded] = {}

    def hold(self, files: dict[str, bytes]) -> None:
        """Encode those of `files` that are new, and forget all other images."""
        self._encoded = {
            name: self._encoded.get(name) or self._tower.encode(file) for name, file in files.items()
        }

    def laid_into(self, model: Any, tree: Tree, nodes: Indices, tokens: Tensor) -> dict[str, Any] | None:
        """The language model's arguments for the tree's `nodes`, which hold `tokens`. None if the tree has no image."""
        if not (first_nodes := tree.images()):
            return None
        axes = len(self._encoded[next(iter(first_nodes.values()))].positions)
        positions = np.empty((axes, len(tree.tokens)), np.int64)
        for sample, path in zip(tree.samples, tree.paths, strict=True):
            for span in (spans := sample.sequence.images):
                check_tokens(sample.sequence.tokens, span, self._encoded[span.name])
            positions[:, path] = positions_of(len(path), spans, self._encoded)
        pieces = []
        for node, name in first_nodes.items():
            places = np.arange(*np.searchsorted(nodes, [node, node + len(self._encoded[name].tokens)]))
            pieces.append((self._encoded[name], nodes[places] - node, places))
        return lay_in(model, tokens, positions[:, nodes], pieces)
