"""From a config to a run. Cheap checks come first, and nothing is written until all have passed."""

import logging
import os
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from buffer.cli import task_environment
from buffer.errors import ConfigError
from rollout.envs.registry import Tasks
from rollout.modeling.allocator import importing_model_libraries
from trainer.config.parse import warn_of_risks
from trainer.config.sources import routed_env
from trainer.data.dataset import load_datasets
from trainer.settings import Config
from trainer.storage import checkpoints
from trainer.storage.branch import Branch
from trainer.storage.fingerprint import model_fingerprint
from trainer.storage.folder import RunFolder
from trainer.storage.identity import (
    FINAL,
    Identity,
    new_identity,
    read_identity,
    resumed_identity,
    stored_precision,
)

if TYPE_CHECKING:  # these load torch, which takes seconds
    from trainer.launch.preflight import Prepared
    from trainer.learning.learner_group import LearnerGroup

log = logging.getLogger(__name__)


class _Inputs:
    def __init__(self, config: Config) -> None:
        warn_of_risks(config)
        _refuse_checkpoint_as_model(Path(config.model.name))
        if source := config.run.from_:
            config = replace(
                config, run=replace(config.run, from_=os.path.abspath(os.path.expanduser(source)))
            )
        self._config = config
        self._run_dir = Path(config.run.dir)
        self._tasks = Tasks(routed_env(config), os.getcwd())
        self._dataset, self._evaluation = load_datasets(config, self._tasks)
        self._wanted = new_identity(config, self._dataset.fingerprint)
        self._fingerprint = cache(model_fingerprint)

    def identity(self) -> Identity:
        return self._resumed() or (self._branch.identity if self._branch else self._wanted)

    def start(self, folder: RunFolder) -> Identity:
        """Like `identity`, in a folder that this process now owns. A new branch gets its first checkpoint."""
        if not self._resumed() and self._branch:
            self._branch.start(folder)
        return self.identity()

    @cached_property
    def _branch(self) -> Branch | None:
        return Branch(self._config, self._wanted, self._fingerprint) if self._config.run.from_ else None

    def _resumed(self) -> Identity | None:
        """The run to continue. If it has saved no step yet, changed settings start a new run and are no error."""
        stored, source = read_identity(self._run_dir), self._config.run.from_
        if stored is None or (source and not _has_trained(self._run_dir)):
            return None
        try:
            if source and not (stored.parent and stored.parent.source == source):
                began = f"was branched from {stored.parent.source}" if stored.parent else "is no branch"
                raise ConfigError(
                    f"The run in {self._run_dir} {began}. To branch from {source}, set another run.name, or another "
                    "run.dir if that is set. To resume the run, leave run.from out."
                )
            return resumed_identity(stored, self._wanted, self._run_dir, self._fingerprint)
        except ConfigError:
            if _has_trained(self._run_dir, after=stored.first_step if source else 0):
                raise
            return None

    def prepare(self) -> "Prepared":
        with importing_model_libraries():
            from trainer.launch.preflight import prepare

        precision = stored_precision(self._run_dir) if _has_trained(self._run_dir) else None
        return anyio.run(prepare, self._config, self._tasks, self._dataset, self._evaluation, precision)


def _refuse_checkpoint_as_model(folder: Path) -> None:
    if checkpoints.is_checkpoint(folder) or checkpoints.is_run(folder):
        raise ConfigError(
            f"model.name = {folder} is a checkpoint or a run's folder. To train on from it, give it in run.from, and "
            f"its initial model in model.name. To take only the weights, give a checkpoint's {checkpoints.MODEL}/ "
            f"or the run's {FINAL}/."
        )


def _has_trained(run_dir: Path, after: int = 0) -> bool:
    """With a branch's first step as `after`, the checkpoint that it copied does not count."""
    own = set(checkpoints.saved(run_dir)) - {checkpoints.path_of(run_dir, after)}
    return bool(own) or (run_dir / FINAL).exists()


@task_environment()
def check(config: Config) -> "Prepared":
    """Everything that `run` checks before it starts."""
    inputs = _Inputs(config)
    inputs.identity()
    nearest = next(p for p in (Path(config.run.dir), *Path(config.run.dir).parents) if os.path.exists(p))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise ConfigError(
            f"Cannot write to {config.run.dir}: {nearest} is not a writable folder. Set run.dir."
        )
    return inputs.prepare()


@task_environment()
def run(config: Config) -> bool:
    """False if a signal stopped it. Under torchrun every rank calls this, and all but rank 0 follow."""
    learners = _join() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
    if learners and learners.ranks.rank:
        learners.follow()
        return True
    finished = _lead(config, learners)
    if learners:
        learners.dismiss()
    return finished


def _lead(config: Config, learners: "LearnerGroup | None") -> bool:
    inputs, folder = _Inputs(config), RunFolder(Path(config.run.dir))
    finished, final = inputs.identity().finished_step, folder.path / FINAL
    if finished is not None and finished >= config.trainer.steps and final.exists():
        log.info(f"This run finished at step {finished}: see {final}. Raise trainer.steps to go on")
        return True

    with importing_model_libraries():
        from trainer.launch.launcher import Launcher

    prepared = inputs.prepare()
    with folder.owned(config.redis.lease_s):
        return anyio.run(Launcher(prepared, folder, inputs.start(folder), learners or _join()).run)


def _join() -> "LearnerGroup":
    with importing_model_libraries():
        from trainer.distributed.ranks import join
        from trainer.learning.learner_group import LearnerGroup

    return LearnerGroup(join())
