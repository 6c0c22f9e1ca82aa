"""Writes each version's folder: a patch, the whole weights, or both. docs/deployment.md has the format."""

from pathlib import Path
from typing import Protocol

from buffer.messages import Probe
from rollout.model.weights.files import MANIFEST, checksum, write_manifest
from rollout.settings import Dtype
from trainer.settings import Config


class WeightSource(Protocol):
    """A `LearnerGroup`, or a `FrozenModel`."""

    def probe(self, tokens: list[int]) -> Probe: ...

    def save_weights(self, folder: Path, dtype: Dtype) -> None: ...

    def save_patch(self, folder: Path) -> bool: ...


class VersionWriter:
    def __init__(self, config: Config, learners: WeightSource) -> None:
        self._config = config
        self._learners = learners
        # Float32 weights nearly all change in every step, and an adapter is small.
        self._patches = (
            config.model.dtype == "bfloat16" and config.engine.prove_weights and not config.trainer.lora.rank
        )
        self._link: dict[str, str] = {}  # the manifest's fields that tie a patch to the last version
        self._since_whole = 0

    def write(self, folder: Path, name: str, version: int) -> None:
        """Call it for every version in turn. `name` is what the new `folder` will be published as."""
        config = self._config
        folder.mkdir(parents=True)
        link = self._link if self._patches and self._learners.save_patch(folder) else {}
        due = self._since_whole >= config.weights.full_every or version == config.trainer.steps
        if whole := not link or due or config.run.audit:
            self._learners.save_weights(folder, config.model.dtype or "float32")
        write_manifest(folder, **link)
        self._link = {"previous": name, "patch_from": checksum(folder / MANIFEST)}
        self._since_whole = 1 if whole else self._since_whole + 1
