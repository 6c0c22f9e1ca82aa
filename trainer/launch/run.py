"""From a config to a run. Cheap checks come first, and nothing is written until all have passed."""

import dataclasses
import logging
import os
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.model.allocator import importing_model_libraries
from rollout.tasks.code_files import code_files, code_hash
from rollout.tasks.registry import Tasks
from rollout.variables import task_environment
from trainer.config.parse import warn_of_risks
from trainer.config.sources import routed_env
from trainer.data.dataset import Data
from trainer.run_folder import checkpoints, final
from trainer.run_folder.branch import Branch, find_parent
from trainer.run_folder.config_files import stored_precision
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import (
    Identity,
    Split,
    new_identity,
    read_identity,
    resumed_identity,
    warn_of_other_hold_out,
)
from trainer.run_folder.layout import FINAL
from trainer.run_folder.saved_model import with_initial_adapter
from trainer.settings import Config

if TYPE_CHECKING:  # these load torch, which takes seconds
    from trainer.launch.preflight import CheckedRun
    from trainer.learner.learner_group import LearnerGroup

log = logging.getLogger(__name__)


class _Inputs:
    def __init__(self, config: Config) -> None:
        warn_of_risks(config)
        _refuse_checkpoint_as_model(Path(config.model.name))
        if source := config.run.from_:
            config = replace(
                config, run=replace(config.run, from_=os.path.abspath(os.path.expanduser(source)))
            )
        self._config = config = with_initial_adapter(config)
        self._run_dir = Path(config.run.dir)
        env = routed_env(config)
        names = sorted({*env.routes.values(), env.name or ""})
        self._task_code = code_hash(file for name in names for file in code_files(name, os.getcwd()))
        self._tasks = Tasks(env, os.getcwd())
        data = Data(config, self._tasks)
        split = self._split(data)
        self._dataset, self._evaluation = data.training(split), data.evaluation(split.seed, trained=split)
        self._wanted = new_identity(config, self._dataset.fingerprint, split)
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
        return Branch(self._config, self._parent, self._wanted, self._fingerprint) if self._parent else None

    @cached_property
    def _parent(self) -> checkpoints.Checkpoint | None:
        return find_parent(self._config) if self._config.run.from_ else None

    def _split(self, data: Data) -> Split:
        """A run on the data of the weights that it starts from, its own or its parent's, trains on the same rows."""
        own = read_identity(self._run_dir) if _has_trained(self._run_dir) else None
        if not (earlier := own or (self._parent and self._parent.run)):
            return data.new_split()
        split, fraction = earlier.split, self._config.data.eval_fraction
        same_rows = data.are_rows_of(split, earlier.locked["data.train"])
        if same_rows and fraction <= split.fraction:
            return replace(split, fraction=fraction)
        if same_rows and self._config.run.from_:
            raise ConfigError(
                f"The weights in run.from were trained with data.eval_fraction = {split.fraction:g}, so they have "
                f"seen rows that {fraction:g} would hold out. Set it as it was, or give new rows in data.eval."
            )
        if self._config.run.from_:
            warn_of_other_hold_out(earlier, self._config)
        return data.new_split(split.seed)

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

    def prepare(self) -> "CheckedRun":
        with importing_model_libraries():
            from trainer.launch.preflight import prepare
            from trainer.model.lora import refuse_unmatched_targets

        final.refuse_to_start_again(self._run_dir)
        config, lora, resumes = self._config, self._config.trainer.lora, _has_trained(self._run_dir)
        precision = stored_precision(self._run_dir) if resumes else None
        run = anyio.run(prepare, config, self._tasks, self._dataset, self._evaluation, precision)
        # An adapter that exists already keeps its targets.
        if lora.target_modules and not (resumes or config.run.from_ or lora.start_from):
            refuse_unmatched_targets(config.model.name, lora.target_modules)
        return dataclasses.replace(run, spec=replace(run.spec, task_code=self._task_code))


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
    return bool(own or final.trained_models(run_dir))


@task_environment()
def check(config: Config) -> "CheckedRun":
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
    finished, model = inputs.identity().finished_step, folder.path / FINAL
    if finished is not None and finished >= config.trainer.steps and model.exists():
        log.info(f"This run finished at step {finished}: see {model}. Raise trainer.steps to go on")
        return True

    with importing_model_libraries():
        from trainer.launch.launcher import Launcher

    prepared = inputs.prepare()
    with folder.owned(config.redis.lease_s):
        return anyio.run(Launcher(prepared, folder, inputs.start(folder), learners or _join()).run)


def _join() -> "LearnerGroup":
    with importing_model_libraries():
        from trainer.distributed.ranks import join
        from trainer.learner.learner_group import LearnerGroup

    return LearnerGroup(join())
