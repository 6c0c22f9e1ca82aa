"""Everything that can be checked before a run touches its folder or Redis."""

import dataclasses
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from buffer.client.connection import RedisConnection
from buffer.errors import ConfigError
from rollout.chat.template import Chat
from rollout.engines.embedded.staging import check_servable
from rollout.engines.vllm.client import preflight
from rollout.model.models import model_without_weights, tower_weights
from rollout.settings import Dtype, WorkerSpec
from rollout.tasks.registry import Tasks
from trainer.algorithms.functions import advantage_function, loss_function
from trainer.algorithms.teacher import check_teacher
from trainer.compute.footprint import empty_model, footprint
from trainer.config.sources import routed_env
from trainer.data.dataset import Dataset
from trainer.distributed.world import world_size
from trainer.evaluation import check_pass_on
from trainer.launch.gpus import Gpus, find_gpus
from trainer.launch.placement import (
    Placement,
    place_engines,
    place_on_cpu,
    place_on_gpus,
    with_precision,
)
from trainer.launch.redis_server import find_server
from trainer.launch.vllm_servers import check_servers
from trainer.learner.optimizer import check_optimizer
from trainer.model_files.processor import check_processor, load_chat
from trainer.monitoring.trackers import check_installed
from trainer.prefix_tree.context_parallel import check_sharing
from trainer.publish.uploads import check_store
from trainer.settings import Config

log = logging.getLogger(__name__)

# If generator.max_context_tokens is unset, it leaves this many tokens beside a reply, and is at least LEAST_CONTEXT.
PROMPT_ROOM = 3840
LEAST_CONTEXT = 4096


@dataclasses.dataclass(frozen=True)
class CheckedModel:
    """What the checks loaded and decided, which is all that a job without workers needs to start."""

    config: Config  # with every setting resolved
    dataset: Dataset
    evaluation: Dataset | None
    tokenizer: Any
    chat: Chat
    placement: Placement


@dataclasses.dataclass(frozen=True)
class CheckedRun(CheckedModel):
    spec: WorkerSpec


def check_model(
    config: Config, dataset: Dataset, evaluation: Dataset | None
) -> tuple[Config, Any, Any, Chat]:
    """The checks of any kind of training. Returns the config, and the model's config, tokenizer and chat format."""
    given_kwargs = config.generator.image_kwargs
    if any(rows.has_images for rows in (dataset, evaluation) if rows):
        config = replace(config, generator=replace(config.generator, image_kwargs=given_kwargs or {}))
    model_config, tokenizer, chat = load_chat(config)
    # If the model takes no images, the check of the rows names the first that has one.
    if chat.processor or given_kwargs is not None:
        check_processor(chat, given_kwargs or {})
    check_installed(config)
    check_optimizer(config.trainer, world_size())
    if config.trainer.lora.rank:
        # This fails if the model has none of the adapter's target modules.
        empty_model(model_config, config.trainer.lora)
    return config, model_config, tokenizer, chat


def model_limit(model_config: Any) -> dict[str, int]:
    return {"the model": getattr(model_config.get_text_config(), "max_position_embeddings", None) or 2**31}


def context_limit(config: Config, limits: dict[str, int]) -> int:
    """`generator.max_context_tokens`, resolved. `limits` has the longest context that each part of the run takes."""
    wanted = max(LEAST_CONTEXT, PROMPT_ROOM + config.generator.max_new_tokens)
    context = config.generator.max_context_tokens or min(wanted, *limits.values())
    for owner, limit in limits.items():
        if context > limit:
            raise ConfigError(
                f"generator.max_context_tokens is {context}, and {owner} takes {limit}. Lower it."
            )
    return context


def placed(
    config: Config,
    model_config: Any,
    chat: Chat,
    precision: tuple[Dtype, Dtype] | None,
    ranks: int,
    teacher_config: Any = None,
) -> tuple[Config, Placement]:
    """Resolves the precision and the size of a pass. With no `ranks`, only engines are placed."""
    config = with_precision(config, gpus := find_gpus(), precision)
    if ranks and (sharers := config.trainer.context_parallel) > 1:
        if ranks % sharers:
            raise ConfigError(
                f"trainer.context_parallel = {sharers} must divide the number of ranks, which is {ranks}. Change it, "
                "or torchrun's --nproc-per-node."
            )
        for shape in filter(None, (model_config, teacher_config)):
            check_sharing(model_without_weights(shape), sharers)
    if not gpus:
        return place_on_cpu(config)
    if not ranks:
        return config, place_engines(config, gpus)
    model = empty_model(model_config, config.trainer.lora)
    teacher = teacher_config and model_without_weights(teacher_config)
    tower = tower_weights(model_config) if chat.processor else 0

    def plan(ranks: int, sharers: int, gpus: Gpus) -> tuple[Config, Placement]:
        for one in filter(None, (model, teacher)):
            check_sharing(one, sharers)
        shared = replace(config, trainer=replace(config.trainer, context_parallel=sharers))
        return place_on_gpus(shared, gpus, footprint(model, shared, ranks, teacher, tower))

    try:
        return plan(ranks, config.trainer.context_parallel, gpus)
    except ConfigError as error:
        raise ConfigError(f"{error}{_what_would_fit(plan, ranks, gpus)}") from None


def _what_would_fit(plan: Callable[[int, int, Gpus], object], given: int, gpus: Gpus) -> str:
    """A sentence on the fewest ranks, and then the fewest that share a sequence, for which there is a `plan`."""
    for ranks in [given] if given > 1 else range(2, gpus.count + 1):
        for sharers in (count for count in range(1, ranks + 1) if ranks % count == 0):
            with suppress(ConfigError):
                plan(ranks, sharers, gpus if given > 1 else dataclasses.replace(gpus, local_ranks=ranks))
                start = f" under torchrun --nproc-per-node {ranks}" * (given == 1)
                return f" It would fit{start}{f' with trainer.context_parallel={sharers}' * (sharers > 1)}."
    return ""


async def prepare(
    config: Config,
    tasks: Tasks,
    dataset: Dataset,
    evaluation: Dataset | None,
    precision: tuple[Dtype, Dtype] | None,
    *,
    training: bool = True,
) -> CheckedRun:
    """`precision` is that of the run which is being resumed, if one is."""
    config, model_config, tokenizer, chat = check_model(config, dataset, evaluation)
    # These fail if the user's loss or advantage function cannot be imported.
    advantage_function(config.trainer)
    loss_function(config.trainer)
    if config.generator.workers != 0 and not (config.engine.urls or config.engine.devices):
        check_servable(model_config)
    if config.weights.url:
        check_store(config.weights.url)
    await _check_redis(config)

    limits = model_limit(model_config)
    for url in config.engine.urls:
        status = await preflight(url, config.run.connect_s, config.generator.most_kept)
        limits[f"vLLM at {url}"] = status.max_context
    teacher_config = None
    if training and config.teacher.is_set:
        teacher_config, limits["the teacher"] = await check_teacher(config, tokenizer)
    context = context_limit(config, limits)
    for rows in filter(None, (dataset, evaluation) if training else (evaluation,)):
        rows.check(tasks, chat, context)
    _tell_of_opened_reasoning(tasks, chat)
    # Other kinds of task name their rewards only as they play, and are checked then.
    if tasks.loaded() and all(task.rewards for task in tasks.loaded()):
        names = {reward.name for reward in tasks.rewards()}
        check_pass_on(config.eval.pass_on if evaluation else None, names)
        if (name := config.trainer.replace_on) and name not in names:
            raise ConfigError(
                f"trainer.replace_on = {name!r} names no reward function. Use: {', '.join(sorted(names))}."
            )

    generator = replace(config.generator, max_context_tokens=context)
    ranks = world_size() if training else 0
    config, placement = placed(
        replace(config, generator=generator), model_config, chat, precision, ranks, teacher_config
    )
    if config.engine.devices:
        check_servers(config)
    assert config.model.dtype is not None
    # Greedy replies to one prompt are all alike, so one is enough.
    if config.eval.temperature == 0:
        generator = replace(generator, eval_samples=generator.eval_samples or 1)
        if evaluation and generator.eval_samples != 1:
            log.warning(
                f"eval.temperature = 0 is greedy, so a prompt's {generator.eval_samples} samples are alike unless its "
                "task varies, and every pass@k is pass@1. Raise eval.temperature, or set generator.eval_samples = 1."
            )
    spec = WorkerSpec(
        run_name=config.run.name,
        seed=config.run.seed,
        dtype=config.model.dtype,
        max_context_tokens=context,
        chat_folder="",  # the publisher fills this in
        workdir=os.getcwd(),
        env=routed_env(config),
        engine=replace(config.engine, urls=[], devices=[], vllm_args=[], vllm_python=None),
        generator=replace(generator, workers=None),
        eval=config.eval,
        steps=config.trainer.steps,
        replace_on=config.trainer.replace_on,
    )
    return CheckedRun(config, dataset, evaluation, tokenizer, chat, placement, spec)


def _tell_of_opened_reasoning(tasks: Tasks, chat: Chat) -> None:
    if (tag := chat.opened_reasoning()) and tasks.rewards():
        log.info(
            f"The chat template ends each prompt with {tag}, so replies begin after that tag and do not hold it, as "
            "in TRL. A reward function can take reasoning_content to get the reasoning apart"
        )


async def _check_redis(config: Config) -> None:
    if config.redis.url is None:
        find_server()
        return
    connection = RedisConnection(config.redis.url, config.run.name, "trainer")
    try:
        await connection.connect(config.run.connect_s)
    finally:
        await connection.close()
