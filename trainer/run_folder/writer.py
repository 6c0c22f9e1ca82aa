"""What a trainer does to its run folder, in order: take up the last checkpoint, keep records, and save the model."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from buffer.errors import ConfigError
from trainer.run_folder import checkpoints, final
from trainer.run_folder.config_files import write_config
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import Identity, read_identity, write_identity
from trainer.run_folder.layout import FINAL, REDIS_URL_FILE
from trainer.run_folder.records import Records
from trainer.settings import Config

log = logging.getLogger(__name__)


class RunWriter:
    """Writes to a folder that this process owns. Making one finds the checkpoint to go on from, and writes nothing."""

    def __init__(self, folder: RunFolder, identity: Identity, config: Config) -> None:
        self.folder = folder
        self.identity = replace(identity, finished_step=None)
        self._config = config
        self.checkpoint, self.state = checkpoints.newest_good(folder.path)
        # This has to be asked before anything is written.
        self.was_untouched = checkpoints.is_untouched(folder.path, self.state)

        # Without its checkpoint, a branch would start from the initial model and not from its parent's weights.
        if identity.parent and not self.checkpoint:
            raise ConfigError(
                f"The branch in {folder.path} has no checkpoint. Restore one, or set another run.dir."
            )
        fewest = checkpoints.fewest_steps(self.state.position, config.trainer.batch_size)
        if config.trainer.steps < fewest:
            raise ConfigError(
                f"Cannot resume {folder.path} with trainer.steps = {config.trainer.steps}: it has issued prompts for "
                f"{fewest} steps. Set at least that many."
            )

    def begin(self) -> None:
        """Mark the run as unfinished. If it has a trained model and will train further, that model is set aside."""
        folder, stored = self.folder, read_identity(self.folder.path)
        if stored and stored.run_id != self.identity.run_id and self.checkpoint:
            log.info("This folder is a copy, and goes on as a run of its own")
            # At the same URL, the copy's Redis would be joined by the workers of the original.
            folder.discard_any(REDIS_URL_FILE)
        if stored and (folder.path / FINAL).exists():
            step = final.step_of(folder.path / FINAL, stored)
            if not step == self.state.position.step == self._config.trainer.steps:
                final.set_aside(folder, step)
        write_identity(folder, self.identity)

    def note_model(self) -> None:
        """Note the initial model's fingerprint. Call it after loading, when a Hub model is sure to be on this host."""
        if not self.identity.model:
            self._note(replace(self.identity, model=model_fingerprint(self._config.model.name)))

    def open_records(self) -> Records:
        """Store the config, and remove the checkpoints and records of steps that will now be trained again."""
        config, step = self._config, self.state.position.step
        write_config(self.folder, config)
        checkpoints.prune(self.folder, step, config.trainer.keep_checkpoints)
        return Records(self.folder, step, self.state.records, audit=config.run.audit)

    def open_episodes(self) -> EpisodeWriter:
        return EpisodeWriter(self.folder, self.state.position.step, self._config.run.episodes_mb)

    def note_task_code(self, task_code: str) -> None:
        self._note(replace(self.identity, task_code=task_code))

    def write_final(self, save: Callable[[Path], None]) -> None:
        """Have `save` write `final/`. If that exists it has these very weights, since `begin` set any others aside."""
        if not (self.folder.path / FINAL).exists():
            with self.folder.creating(self.folder.path / FINAL, durable=True) as staged:
                save(staged)

    def finish(self, step: int) -> None:
        self._note(replace(self.identity, finished_step=step))

    def _note(self, identity: Identity) -> None:
        write_identity(self.folder, identity)
        self.identity = identity
