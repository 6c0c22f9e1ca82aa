"""`run.from`: a new run begins with a copy of another's checkpoint, and then resumes from that like any run."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from buffer.errors import ConfigError
from buffer.messages import Position
from rollout.model.weights.files import MANIFEST, read_manifest
from trainer.run_folder import checkpoints
from trainer.run_folder.checkpoints import Checkpoint, State
from trainer.run_folder.fingerprint import Fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import FORMAT, Identity, Parent, check_model, write_identity
from trainer.run_folder.layout import AUDIT, CHECKPOINTS, EPISODES, EVAL
from trainer.settings import Config

log = logging.getLogger(__name__)


def find_parent(config: Config) -> Checkpoint:
    source = Path(config.run.from_ or "")
    if source.resolve().is_relative_to(Path(config.run.dir).resolve()):
        raise ConfigError(
            f"run.from is inside this run's own folder, {config.run.dir}. Give the branch another run.name, or "
            "another run.dir if that is set."
        )
    found = checkpoints.find(source, "run.from")
    if found is None:
        raise ConfigError(
            f"run.from = {source} is not a checkpoint. Give a folder in a run's checkpoints/, or a run's folder "
            "for its newest one. Weights with no optimizer state, such as final/, go in model.name."
        )
    return found


class Branch:
    """The constructor checks that the settings fit the parent's checkpoint. Nothing is written until `start`."""

    def __init__(
        self, config: Config, found: Checkpoint, wanted: Identity, fingerprint: Callable[[str], Fingerprint]
    ) -> None:
        self._path, parent, position = found.path, found.run, found.state.position
        self._check_model(parent, wanted, fingerprint)
        self._same_order = parent.split == wanted.split and all(
            parent.locked[name] == wanted.locked[name] for name in ("data.train", "run.seed")
        )
        position = (
            _taken_back(position)
            if self._same_order
            else replace(position, next_ticket=0, open=(), resting={})
        )
        fewest = max(position.step + 1, checkpoints.fewest_steps(position, config.trainer.batch_size))
        if config.trainer.steps < fewest:
            raise self._refusal(
                f"trainer.steps = {config.trainer.steps} includes its {position.step} steps. Set at least {fewest}"
            )
        self.identity = replace(wanted, parent=Parent(str(config.run.from_), parent.run_id, position.step))
        # The state has no stamp. The resume therefore treats the folder as a copy, and starts a new lineage.
        self._state = State(found.state.lineage, position, {}, run=self.identity)

    def start(self, folder: RunFolder) -> None:
        """Copy the checkpoint, so that the branch no longer needs its parent."""
        place = (
            "goes on from its place in the data" if self._same_order else "starts the data from its beginning"
        )
        log.info(f"Branching from {self._path}. The run {place}")
        # An earlier start that saved no step of its own may have left these.
        folder.discard_any(CHECKPOINTS, EVAL, EPISODES, AUDIT)
        write_identity(folder, self.identity)
        with folder.creating(
            checkpoints.path_of(folder.path, self._state.position.step), durable=True
        ) as staged:
            shutil.copytree(self._path, staged, copy_function=shutil.copyfile)
            fields = asdict(read_manifest(staged)) | asdict(self._state) | {"format": FORMAT}
            (staged / MANIFEST).write_bytes(msgspec.json.encode(fields))

    def _check_model(
        self, parent: Identity, wanted: Identity, fingerprint: Callable[[str], Fingerprint]
    ) -> None:
        """Refuse another initial model, adapter or optimizer than the parent's.

        The checkpoint replaces its weights, but the run still uses that model: as the KL term's reference, as the
        base of an adapter, and for its tokenizer and the layout of its files.
        """
        for name, was in ({"trainer.optimizer": "null"} | parent.locked).items():
            if name.startswith(("trainer.lora.", "trainer.optimizer")) and wanted.locked[name] != was:
                raise self._refusal(
                    f"it was trained with {name} = {was}, not {wanted.locked[name]}. Change that back"
                )
        try:
            check_model(parent, wanted, self._path, fingerprint)
        except ConfigError:
            if not (parent.model or fingerprint(msgspec.json.decode(parent.locked["model.name"]))):
                raise self._refusal(
                    f"its run began with the model {parent.locked['model.name']}, which is gone, so model.name "
                    "cannot be compared with it. Put the model or a link to it there"
                ) from None
            raise self._refusal(
                f"its run began with the model {parent.locked['model.name']}, and model.name = "
                f"{wanted.locked['model.name']} does not have the same files. Set model.name to that model"
            ) from None

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"Cannot branch from {self._path}: {reason}.")


def _taken_back(position: Position) -> Position:
    """Take back the last tickets, which the parent issued ahead and did not train on.

    If 7, 10 and 11 are open and the next ticket is 12, then only 7 stays open and the next is 10. The branch issues
    them again if it needs them, so it may have fewer steps or a smaller batch than its parent.
    """
    tickets, next_ticket = list(position.open), position.next_ticket
    while tickets and tickets[-1] == next_ticket - 1:
        next_ticket = tickets.pop()
    return replace(position, next_ticket=next_ticket, open=tuple(tickets))
