"""Evaluation alone, as a job for the launcher. It publishes one version, and has workers play the evaluation set.

The job has an id, a folder, a Redis and workers of its own, so it leaves alone the run whose settings it was given.
"""

import logging
import os
import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buffer.client.consumer import Consumer
from buffer.errors import ConfigError
from buffer.messages import Position, new_lineage
from rollout.model.weights import store
from rollout.tasks.registry import Tasks
from rollout.variables import task_environment
from trainer import evaluation
from trainer.config.sources import routed_env
from trainer.data.dataset import Data, Dataset
from trainer.launch.gpus import find_gpus
from trainer.launch.launcher import launch
from trainer.launch.preflight import CheckedRun, prepare
from trainer.launch.redis_server import find_server
from trainer.monitoring.progress import Progress
from trainer.publish.frozen_model import FrozenModel
from trainer.publish.publisher import Publisher
from trainer.run_folder.config_files import write_config
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import (
    Split,
    new_identity,
    read_identity,
    warn_of_other_hold_out,
    write_identity,
)
from trainer.run_folder.layout import REDIS, REDIS_URL_FILE, VERSIONS
from trainer.run_folder.records import write_evaluations
from trainer.run_folder.saved_model import SavedModel, find_model, with_initial_adapter
from trainer.settings import Config, TrackSettings, TrainerSettings

log = logging.getLogger(__name__)


@task_environment()
def evaluate_model(given: Config) -> dict[str, Any]:
    """Returns a line of eval.jsonl, with what was evaluated and how."""
    find_server(otherwise="since an evaluation starts its own")
    _refuse_gpus_in_use(given)
    model = model_to_serve(given)
    config = without_training(given, model)
    tasks = Tasks(routed_env(config), os.getcwd())
    rows = _unseen_rows(Data(config, tasks), given, model)
    run = anyio.run(partial(prepare, config, tasks, rows, rows, None, training=False))

    folder, identity = RunFolder(Path(config.run.dir)), new_identity(config, "")
    temperature = config.eval.temperature
    about = {
        "model": given.model.name,
        "temperature": config.generator.temperature if temperature is None else temperature,
        "pass_on": config.eval.pass_on,
        "pass_reward": config.trainer.pass_reward,
        "dir": config.run.dir,
    }
    with folder.owned(config.redis.lease_s):
        write_identity(folder, identity)
        write_config(folder, given)
        try:
            result = anyio.run(_play, run, folder, identity.run_id, model) | about
            write_evaluations(folder, [result])
        finally:
            folder.discard_any(VERSIONS, REDIS, REDIS_URL_FILE)
            if config.weights.url:
                store.remove(f"{config.weights.url}/{identity.run_id}")
    return result


def _unseen_rows(data: Data, config: Config, model: SavedModel) -> Dataset:
    """The evaluation set, less the prompts that the model is known to have trained on.

    An untrained model gets the set of the run whose settings these are, so that the two figures can be compared.
    """
    if not (config.data.eval or config.data.eval_fraction):
        raise ConfigError(
            "There is nothing to evaluate on. Set data.eval to a prompt file, or data.eval_fraction."
        )
    run = model.run
    with suppress(ConfigError):
        run = run or read_identity(Path(config.run.dir))
    same_rows = run is not None and data.are_rows_of(run.split, run.locked["data.train"])
    if model.run and not same_rows:
        warn_of_other_hold_out(model.run, config)
    split = run.split if run and (same_rows or model.run) else Split()
    rows = data.evaluation(split.seed, trained=split if same_rows else None)
    if rows is None:
        raise ConfigError("The run has trained on every one of these prompts. Give new rows in data.eval.")
    return rows


def model_to_serve(config: Config) -> SavedModel:
    model = find_model(config.model.name, config.trainer.lora)
    return (
        SavedModel(model.base, with_initial_adapter(config).trainer.lora) if model.lora.start_from else model
    )


def without_training(config: Config, model: SavedModel) -> Config:
    """The settings of the job. It is a run in a new folder, with no steps left to take."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    trainer = TrainerSettings(
        steps=model.step,
        pass_reward=config.trainer.pass_reward,
        # If model.dtype is unset, the engines' dtype follows from this.
        compute_dtype=config.trainer.compute_dtype,
        lora=model.lora,
    )
    return replace(
        config,
        run=replace(config.run, dir=f"{config.run.dir}-eval/{name}"),
        redis=replace(config.redis, url=None),
        model=replace(config.model, name=model.base),
        generator=replace(
            config.generator, workers=config.generator.workers or len(config.engine.urls) or None
        ),
        trainer=trainer,
        weights=replace(config.weights, url=config.weights.url if config.engine.urls else None),
        track=TrackSettings(),
    )


def _refuse_gpus_in_use(config: Config) -> None:
    """An engine takes a GPU's free memory, which a trainer there may need in its next step."""
    chosen = config.engine.urls or "CUDA_VISIBLE_DEVICES" in os.environ
    if not chosen and RunFolder(Path(config.run.dir)).has_live_trainer(config.redis.lease_s) and find_gpus():
        raise ConfigError(
            f"The run in {config.run.dir} is training, and an engine on its GPUs could take memory that it needs. "
            "Name free GPUs in CUDA_VISIBLE_DEVICES, or another server in engine.urls."
        )


async def _play(run: CheckedRun, folder: RunFolder, run_id: str, model: SavedModel) -> dict[str, Any]:
    config, step = run.config, model.step
    log.info(f"Evaluating {model.weights or model.base} on {len(run.dataset)} prompts, in {folder.path}")
    async with launch(run, folder, on_signal=lambda: log.info("Stopping")) as services:
        consumer = services.consumer
        await _publish(run, folder, run_id, model, consumer)
        result, episodes = await evaluation.evaluate(
            consumer, run.dataset, step, config.trainer, config.eval.pass_on
        )
        EpisodeWriter(folder, step, config.run.episodes_mb).write(step, episodes, evaluation=True)
        Progress(0).engines([worker.report for worker in (await consumer.overview()).workers])
        await services.finish()
        return result
    # Only a signal gets past the block.
    raise KeyboardInterrupt


async def _publish(
    run: CheckedRun, folder: RunFolder, run_id: str, model: SavedModel, consumer: Consumer
) -> None:
    """The model is in this process's memory only until this returns."""
    frozen = await run_sync(FrozenModel, run.config, model.weights)
    publisher = Publisher(run.config, folder, frozen, consumer, new_lineage())
    await publisher.open_run(run_id, run.spec, run.chat, Position(model.step))
