"""The body of `trainer.play`: an embedded engine and the task in this one process, with no Redis and no worker.

The threads are as in a task's process, so that a task behaves as it will in training. The event loop has a thread of
its own, and the main thread is free for reward functions that set alarms.
"""

import asyncio
import logging
import math
import tempfile
import threading
from bdb import BdbQuit
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import anyio
import psutil
from msgspec.structs import replace

from buffer.errors import SaltstreamError
from buffer.messages import Group, Prompt, episodes_of, in_run
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.errors import TaskRaised
from rollout.model.weights.files import write_manifest
from rollout.salt import WeightVersion
from rollout.scores import settle
from rollout.tasks.agent_apis.server import agent_server
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.play import LocalPlayer
from rollout.tasks.players import no_outage, play_all
from rollout.tasks.processes.guarded_calls import GuardedCaller, Shared
from rollout.tasks.registry import Tasks
from rollout.threads import MAIN_THREAD
from trainer.data.dataset import Dataset
from trainer.episode_view import print_episode
from trainer.launch.eval_job import model_to_serve, without_training
from trainer.launch.preflight import CheckedRun, prepare
from trainer.publish.frozen_model import FrozenModel
from trainer.run_folder.saved_model import SavedModel
from trainer.settings import Config

log = logging.getLogger(__name__)


class _PatientCaller(GuardedCaller):
    """It has no time limit, since someone may be at a breakpoint. Quitting the debugger ends the command."""

    def __init__(self, shared: Shared, _timeout_s: float, group: str) -> None:
        super().__init__(shared, math.inf, group)

    async def call(self, name: str, function: Callable[[], Any], **options: Any) -> Any:
        try:
            return await super().call(name, function, **options)
        except TaskRaised as error:
            if isinstance(error.__context__, BdbQuit):
                raise SaltstreamError("Stopped from the debugger.") from None
            raise


def play(given: Config, tasks: Tasks, dataset: Dataset, prompts: int, samples: int | None) -> int:
    """Returns the exit code, which is 1 if the task failed on some episode."""
    if given.engine.urls or given.engine.devices:
        log.info("Replies come from the embedded engine, and not from vLLM")
    model = model_to_serve(given)
    config = without_training(given, model)
    config = replace(
        config,
        engine=replace(config.engine, urls=[], devices=[]),
        generator=replace(config.generator, workers=1),
        env=replace(config.env, retries=0),
        weights=replace(config.weights, url=None),
    )
    run = anyio.run(partial(prepare, config, tasks, dataset, dataset, None, training=False))
    chosen = [dataset.evaluation_prompt(index) for index in range(min(prompts, len(dataset)))]
    result = Future[int]()

    def in_the_background() -> None:
        try:
            result.set_result(asyncio.run(_play(run, model, tasks, chosen, samples)))
        except BaseException as error:
            result.set_exception(error)
        MAIN_THREAD.close()

    MAIN_THREAD.ident = threading.get_ident()
    threading.Thread(target=in_the_background, name="loop", daemon=True).start()
    try:
        MAIN_THREAD.run()
    finally:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    return result.result()


async def _play(
    run: CheckedRun, model: SavedModel, tasks: Tasks, prompts: list[Prompt], samples: int | None
) -> int:
    spec, warn, failed = run.spec, cache(log.warning), False
    engine = await _engine(run, model)
    player = LocalPlayer(
        spec,
        run.chat,
        tasks,
        warn,
        partial(_PatientCaller, Shared(lambda _: None, is_fork=False)),
        in_turn=True,
    )
    async with agent_server(warn):
        for number, prompt in enumerate(prompts):
            job = Job(
                group=str(number),
                row=prompt.row,
                images=prompt.images,
                episodes=samples or spec.generator.n_samples_per_prompt,
                temperature=spec.generator.temperature,
                seed=(spec.seed, number),
                version=model.step,
            )
            played = await play_all(
                player, job, Callbacks(lambda _, request: engine.generate(request), no_outage)
            )
            rewarded, unscored = settle(played, spec.env.unfinished_reward)
            group = Group(
                ticket=number,
                prompt_id=prompt.prompt_id,
                epoch=0,
                lineage="",
                start_version=model.step,
                salt=None,
                worker="",
                trajectories=rewarded,
                unscored=unscored,
            )
            for episode in in_run(episodes_of(group), model.step, prompt):
                print_episode(episode)
                failed |= bool(episode.error)
    await engine.close()
    return int(failed)


async def _engine(run: CheckedRun, model: SavedModel) -> EmbeddedEngine:
    """It reads the weights as a run would publish them."""
    spec = run.spec
    cache_tokens = spec.engine.cache_tokens or 2 * spec.max_context_tokens  # it may share a GPU with a run
    engine = EmbeddedEngine(
        spec.dtype,
        spec.max_context_tokens,
        cache_tokens,
        run.chat.decode,
        kernels=spec.engine.kernels,
        processor=run.chat.processor,
    )
    with tempfile.TemporaryDirectory(prefix="saltstream-play-") as folder:
        FrozenModel(run.config, model.weights).save_weights(Path(folder), spec.dtype)
        write_manifest(Path(folder))
        await engine.sync(Update(WeightVersion("play", "play", model.step), folder, prove=False))
    return engine
