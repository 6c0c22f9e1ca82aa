"""From a config to a run. Cheap checks come first, and nothing is written until all have passed."""

import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from trainer.distributed.world import world_size
from trainer.run_folder import checkpoints, final
from trainer.run_folder.config_files import stored_precision
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import (
    Split,
    new_identity,
    warn_of_other_hold_out,
)
from trainer.run_folder.layout import FINAL
from trainer.run_folder.saved_model import with_initial_adapter
from trainer.run_folder.start import Start
from trainer.run_folder.writer import RunWriter
from trainer.settings import Config

# This module loads torch, which takes seconds.
if TYPE_CHECKING:
    from trainer.learner.learner_group import LearnerGroup

log = logging.getLogger(__name__)


class _Inputs:
    """A run's tasks, data and identity. They are checked before torch is imported, so a mistake shows at once."""

    def __init__(self, config: Config) -> None:
        warn_of_risks(config)
        _refuse_checkpoint_as_model(Path(config.model.name))
        if source := config.run.from_:
            config = replace(
                config, run=replace(config.run, from_=os.path.abspath(os.path.expanduser(source)))
            )
        self._config = config = with_initial_adapter(config)
        self._run_dir = Path(config.run.dir)
        self.start = Start(config)
        env = routed_env(config)
        names = sorted({*env.routes.values(), env.name or ""})
        self._task_code = code_hash(file for name in names for file in code_files(name, os.getcwd()))
        self._tasks = Tasks(env, os.getcwd())
        data = Data(config, self._tasks)
        split = self._split(data)
        self._dataset, self._evaluation = data.training(split), data.evaluation(split.seed, trained=split)
        if epochs := config.trainer.epochs:
            # The last batch is filled from the next epoch. Rounding keeps 0.1 x 30 from passing for more than 3.
            steps = max(1, math.ceil(round(epochs * len(self._dataset) / config.trainer.batch_size, 9)))
            self._config = config = replace(config, trainer=replace(config.trainer, steps=steps, epochs=None))
            self.start = Start(config)
        self.steps = config.trainer.steps
        self.wanted = new_identity(config, self._dataset.fingerprint, split)

    def _split(self, data: Data) -> Split:
        """If a resume or a branch has the data that its weights were trained on, it keeps the same rows out."""
        if not (earlier := self.start.earlier_run()):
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

    def prepare(self) -> Any:
        """A `CheckedRun`, or for supervised training a `CheckedModel`."""
        with importing_model_libraries():
            from trainer.launch.preflight import prepare
            from trainer.launch.sft_job import prepare_supervised
            from trainer.model_files.lora import refuse_unmatched_targets

        final.refuse_to_start_again(self._run_dir)
        config, lora, resumes = self._config, self._config.trainer.lora, self.start.has_trained()
        precision = stored_precision(self._run_dir) if resumes else None
        if config.is_supervised:
            run = prepare_supervised(config, self._dataset, self._evaluation, precision)
        else:
            run = anyio.run(prepare, config, self._tasks, self._dataset, self._evaluation, precision)
            run = dataclasses.replace(run, spec=replace(run.spec, task_code=self._task_code))
        # An adapter that exists already keeps its targets.
        if lora.target_modules and not (resumes or config.run.from_ or lora.start_from):
            refuse_unmatched_targets(config.model.name, lora.target_modules)
        return run


def _refuse_checkpoint_as_model(folder: Path) -> None:
    if checkpoints.is_checkpoint(folder) or checkpoints.is_run(folder):
        raise ConfigError(
            f"model.name = {folder} is a checkpoint or a run's folder. To train on from it, give it in run.from, and "
            f"its initial model in model.name. To take only the weights, give a checkpoint's {checkpoints.MODEL}/ "
            f"or the run's {FINAL}/."
        )


@task_environment()
def check(config: Config) -> Any:
    """Make every check that `run` makes before it starts, and write nothing."""
    inputs = _Inputs(config)
    inputs.start.identity(inputs.wanted)
    nearest = next(p for p in (Path(config.run.dir), *Path(config.run.dir).parents) if os.path.exists(p))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise ConfigError(
            f"Cannot write to {config.run.dir}: {nearest} is not a writable folder. Set run.dir."
        )
    return inputs.prepare()


def without_workers(config: Config) -> Config:
    return _with_workers(config, 0, [])


def _with_workers(config: Config, workers: int | None, devices: list[Any]) -> Config:
    generator = replace(config.generator, workers=workers)
    return replace(config, generator=generator, engine=replace(config.engine, devices=devices))


@task_environment()
def run(config: Config, *, no_workers: bool = False) -> bool:
    """Train, and return False if a signal stopped the run. Under torchrun, rank 0 leads and the others follow."""
    learners = _join() if world_size() > 1 else None
    if learners and learners.ranks.rank:
        learners.follow()
        return True
    finished = _lead(config, learners, no_workers)
    if learners:
        learners.dismiss()
    return finished


def _lead(config: Config, learners: "LearnerGroup | None", no_workers: bool) -> bool:
    inputs = _Inputs(without_workers(config) if no_workers else config)
    folder = RunFolder(Path(config.run.dir))
    finished, model = inputs.start.identity(inputs.wanted).finished_step, folder.path / FINAL
    if finished is not None and finished >= inputs.steps and model.exists():
        length = "trainer.epochs" if config.trainer.epochs else "trainer.steps"
        log.info(f"This run finished at step {finished}: see {model}. Raise {length} to go on")
        return True

    with importing_model_libraries():
        from trainer.launch.sft_job import SupervisedJob
        from trainer.launch.train_job import TrainJob

    checked = inputs.prepare()
    stored = checked.config
    if no_workers:  # other nodes read from the stored config which workers and engines to start
        stored = _with_workers(stored, config.generator.workers, config.engine.devices)
    with folder.owned(config.redis.lease_s):
        writer = RunWriter(folder, inputs.start.begin(folder, inputs.wanted), stored)
        job = SupervisedJob if config.is_supervised else TrainJob
        return anyio.run(job(checked, writer, learners or _join()).run)


def _join() -> "LearnerGroup":
    with importing_model_libraries():
        from trainer.distributed.ranks import join
        from trainer.learner.learner_group import LearnerGroup

    return LearnerGroup(join())
