"""Environments from `skyrl-gym`: a registered id, or a subclass of its `BaseTextEnv`."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from buffer.errors import ConfigError
from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, as_messages, row_messages
from rollout.errors import EpisodeError
from rollout.limits import as_metrics, as_reward
from rollout.tasks.adapters.classes import ClassEnvironment
from rollout.tasks.reward_forms import ground_truth


def is_skyrl_class(target: object) -> bool:
    return any(base.__module__.startswith("skyrl_gym.") for base in getattr(target, "__mro__", ()))


def registered(env_id: str) -> Callable[..., Any]:
    try:
        from skyrl_gym.envs.registration import load_env_creator, registry
    except ImportError:
        raise ConfigError(
            f'skyrl:{env_id} needs skyrl-gym. In the checkout, run: pip install ".[skyrl]"'
        ) from None
    if env_id not in registry:
        raise ConfigError(f"skyrl-gym has no environment {env_id!r}. It has: {', '.join(sorted(registry))}")
    spec = registry[env_id]
    try:
        creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(spec.entry_point)
    except ImportError as error:
        raise ConfigError(f"skyrl:{env_id} needs another package ({error}). Install it.") from None
    return partial(creator, **spec.kwargs)


def _config_defaults(creator: Callable[..., Any]) -> dict[str, Any]:
    """SkyRL's trainer starts from the defaults of the dataclass that `env_config` is annotated with."""
    with suppress(NameError, KeyError, AttributeError, ValueError):
        annotation = inspect.signature(creator, eval_str=True).parameters["env_config"].annotation
        for kind in (annotation, *get_args(annotation)):
            with suppress(TypeError):  # it is no dataclass, or has a field without a default
                if dataclasses.is_dataclass(kind) and isinstance(kind, type):
                    return dataclasses.asdict(kind())
    return {}


class SkyrlEnvironment(ClassEnvironment):
    """`env.args` are its `env_config`, and the row's other columns its `extras`."""

    async def reset(self) -> list[Message]:
        await self._create(self._construct)
        opened = await self._call("init", row_messages(self.row))
        return as_messages(opened[0] if isinstance(opened, tuple) else opened, "What init() returns")

    async def step(self, reply: Reply) -> list[Message] | None:
        step = await self._call("step", reply.text)
        if not isinstance(step, dict) or not {"reward", "done"} <= step.keys():
            raise EpisodeError(f"A SkyRL step must give `reward` and `done`, not {step!r:.80}")
        observations = self._observations(step.get("observations"), "The step's observations")
        has_metrics = step["done"] and hasattr(self._instance, "get_metrics")
        metrics = as_metrics(
            (has_metrics and await self._call("get_metrics")) or {}, "What get_metrics() returns"
        )
        self.conversation.add_score(as_reward(step["reward"]), {}, metrics)
        return None if step["done"] else observations

    def _construct(self) -> Any:
        from omegaconf import DictConfig

        extras = {"extra_info": {}} | _without_nulls(self.row)
        del extras["prompt"]
        extras.pop("env_class", None)
        extra_info = extras["extra_info"] if isinstance(extras["extra_info"], dict) else {}
        # Many environments give their reward only on their last turn, so they must know if the run allows fewer turns.
        max_turns = self.conversation.max_turns
        wanted = extras.get("max_turns", extra_info.get("max_turns", max_turns))
        extras["max_turns"] = min(int(wanted), max_turns)
        if "max_turns" in extra_info:
            extra_info["max_turns"] = min(int(extra_info["max_turns"]), max_turns)
        if (truth := ground_truth(self.row)) is not None:
            if isinstance(truth, int | float) or "####" in str(truth):  # SkyRL compares it with text
                truth = str(truth).rpartition("####")[2].replace(",", "").strip()
            for column in ("reward_spec", "reward_model"):
                extras.setdefault(column, {"ground_truth": truth})
        config: Any = _config_defaults(self.task.target) | self.task.args
        return self.task.target(env_config=DictConfig(config), extras=extras)


def _without_nulls(value: Any) -> Any:
    """In a Parquet file, each row has a null for every field that only other rows have."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}
