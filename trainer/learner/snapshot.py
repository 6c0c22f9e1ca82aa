"""A learner's weights and optimizer in a checkpoint. All ranks write one together, and any number can read it."""

import os
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim import Optimizer

from trainer.distributed.ranks import Ranks
from trainer.distributed.tensor_files import Tensors, placed_like, read_tensors, shares_of, write_tensors
from trainer.learner.host_memory import free_memory
from trainer.model_files.original import Original
from trainer.model_files.writing import write_weights
from trainer.run_folder.checkpoints import MODEL

# The copy for a checkpoint may take this share of the host's free memory.
MOST_OF_FREE_MEMORY = 0.75
_NUMBERS = "optimizer-numbers.json"


class Snapshot:
    """One rank's part of a checkpoint. It refers to the live tensors until `copy_to_host` succeeds."""

    def __init__(
        self, weights: Tensors, optimizer: Optimizer, original: Original | None, ranks: Ranks
    ) -> None:
        self._original = original
        # A checkpoint may be written while a version is being published, so it is gathered on its own channel.
        self._ranks = replace(ranks, files=ranks.checkpoints)
        self._random = random.getstate()
        # Some optimizers count their steps in a plain number. Each entry has a weight's name, the kind and the value.
        self._numbers: list[tuple[str, str, float]] = []
        states = {"random/cpu": torch.get_rng_state()}
        if ranks.device.type == "cuda":
            states["random/cuda"] = torch.cuda.get_rng_state(ranks.device)
        for name, weight in weights.items():
            for kind, state in optimizer.state.get(weight, {}).items():
                if isinstance(state, torch.Tensor):
                    states[f"{kind}/{name}"] = state
                else:
                    self._numbers.append((name, kind, state))
        self._weights, self._optimizer = shares_of(weights), shares_of(states)

    def copy_to_host(self) -> bool:
        """Make a copy, so that training can go on. Returns False, and copies nothing, if the host lacks the memory."""
        size = sum(share.values.nbytes for share in (*self._weights.values(), *self._optimizer.values()))
        if size * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > MOST_OF_FREE_MEMORY * free_memory():
            return False
        self._weights = {name: share.copied_to_host() for name, share in self._weights.items()}
        self._optimizer = {name: share.copied_to_host() for name, share in self._optimizer.items()}
        return True

    def write(self, folder: Path) -> dict[str, str]:
        """Returns the file of each weight that this rank wrote."""
        write_tensors(self._optimizer, folder, "optimizer", self._ranks)
        if self._ranks.rank == 0:
            (folder / "random.json").write_bytes(msgspec.json.encode(self._random))
            if self._numbers:
                (folder / _NUMBERS).write_bytes(msgspec.json.encode(self._numbers))
        return write_weights(self._weights, self._original, self._ranks, folder / MODEL, "float32")


@torch.no_grad()
def restore_optimizer(folder: Path, weights: Tensors, optimizer: Optimizer, ranks: Ranks) -> None:
    """Load the state of the optimizer, and of the random generators, from the checkpoint in `folder`."""
    for key, tensor in read_tensors(folder, "optimizer"):
        kind, _, name = key.partition("/")
        if kind != "random":
            optimizer.state[weights[name]][kind] = placed_like(tensor, weights[name])
        elif name == "cpu":
            torch.set_rng_state(tensor.clone())
        elif ranks.device.type == "cuda":
            torch.cuda.set_rng_state(tensor.clone(), ranks.device)
    if (folder / _NUMBERS).exists():
        for name, kind, number in msgspec.json.decode((folder / _NUMBERS).read_bytes()):
            optimizer.state[weights[name]][kind] = number
    saved = (folder / "random.json").read_bytes()
    random.setstate(msgspec.json.decode(saved, type=tuple[int, tuple[int, ...], Any]))
