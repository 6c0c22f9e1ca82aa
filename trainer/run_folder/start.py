"""Decides how a run begins in its folder: as a new run, as a resume, or as a branch of another run."""

from functools import cache, cached_property
from pathlib import Path

from buffer.errors import ConfigError
from trainer.run_folder import checkpoints, final
from trainer.run_folder.branch import Branch, find_parent
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import Identity, read_identity, resumed_identity
from trainer.settings import Config


class Start:
    """Only `begin` writes. The other methods read the folder anew each time, since another trainer may own it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._run_dir = Path(config.run.dir)
        self._fingerprint = cache(model_fingerprint)

    def has_trained(self, after: int = 0) -> bool:
        """Whether the folder has a trained model, or a checkpoint other than that of step `after`."""
        own = set(checkpoints.saved(self._run_dir)) - {checkpoints.path_of(self._run_dir, after)}
        return bool(own or final.trained_models(self._run_dir))

    def earlier_run(self) -> Identity | None:
        """The run whose weights this one goes on from: itself if it resumes, or else its parent."""
        own = read_identity(self._run_dir) if self.has_trained() else None
        return own or (self._parent.run if self._parent else None)

    def identity(self, wanted: Identity) -> Identity:
        """The identity that the run will have. `wanted` is the one that a new run would get from the settings."""
        if resumed := self._resumed(wanted):
            return resumed
        branch = self._branch(wanted)
        return branch.identity if branch else wanted

    def begin(self, folder: RunFolder, wanted: Identity) -> Identity:
        """Like `identity`, once this process owns the folder. A new branch gets its first checkpoint here."""
        if not self._resumed(wanted) and (branch := self._branch(wanted)):
            branch.start(folder)
        return self.identity(wanted)

    @cached_property
    def _parent(self) -> checkpoints.Checkpoint | None:
        return find_parent(self._config) if self._config.run.from_ else None

    def _branch(self, wanted: Identity) -> Branch | None:
        return Branch(self._config, self._parent, wanted, self._fingerprint) if self._parent else None

    def _resumed(self, wanted: Identity) -> Identity | None:
        """The identity to resume with, or None to start afresh."""
        stored, source = read_identity(self._run_dir), self._config.run.from_
        if stored is None or (source and not self.has_trained()):
            return None
        try:
            if source and not (stored.parent and stored.parent.source == source):
                began = f"was branched from {stored.parent.source}" if stored.parent else "is no branch"
                raise ConfigError(
                    f"The run in {self._run_dir} {began}. To branch from {source}, set another run.name, or another "
                    "run.dir if that is set. To resume the run, leave run.from out."
                )
            return resumed_identity(stored, wanted, self._run_dir, self._fingerprint)
        except ConfigError:
            # A run that has saved no step of its own has nothing to lose, so it starts afresh with the new settings.
            # The checkpoint that a branch copied from its parent is not its own.
            if self.has_trained(after=stored.first_step if source else 0):
                raise
            return None
