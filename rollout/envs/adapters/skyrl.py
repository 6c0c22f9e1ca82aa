"""Environments from `skyrl-gym`: a registered id, or a subclass of its `BaseTextEnv`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.conversation import Conversation, Reply
from rollout.chat.messages import Message, as_messages, as_reward, row_messages
from rollout.envs.adapters.rewards import ground_truth
from rollout.envs.base import ClassEnvironment
from rollout.envs.step import Step
from rollout.errors import EpisodeError


def is_skyrl_class(target: object) -> bool:
    return any(base.__module__.startswith("skyrl_gym.") for base in getattr(target, "__mro__", ()))


def registered(env_id: str) -> Callable[..., Any]:
    try:
        import skyrl_gym
        from skyrl_gym.envs.registration import registry
    except ImportError:
        raise ConfigError(
            f'skyrl:{env_id} needs skyrl-gym. In the checkout, run: pip install ".[skyrl]"'
        ) from None
    if env_id not in registry:
        raise ConfigError(f"skyrl-gym has no environment {env_id!r}. It has: {', '.join(sorted(registry))}")
    return partial(skyrl_gym.make, env_id)


class SkyrlEnvironment(ClassEnvironment):
    """`env.args` are its `env_config`, and the row's other columns its `extras`."""

    async def play(self, conversation: Conversation) -> float:
        self._max_turns = conversation.max_turns
        return await super().play(conversation)

    async def reset(self) -> list[Message]:
        await self._create(self._construct)
        opened = await self._call("init", row_messages(self._row))
        return as_messages(opened[0] if isinstance(opened, tuple) else opened, "What init() returns")

    async def step(self, reply: Reply) -> Step:
        step = await self._call("step", reply.text)
        if not isinstance(step, dict) or not {"reward", "done"} <= step.keys():
            raise EpisodeError(f"A SkyRL step must give `reward` and `done`, not {step!r:.80}")
        observations = as_messages(step.get("observations") or [], "The step's observations")
        return Step(observations, as_reward(step["reward"]), bool(step["done"]))

    def _construct(self) -> Any:
        from omegaconf import DictConfig

        extras = {"extra_info": {}} | _without_nulls(self._row)
        del extras["prompt"]
        extras.pop("env_class", None)
        extra_info = extras["extra_info"] if isinstance(extras["extra_info"], dict) else {}
        extras.setdefault("max_turns", extra_info.get("max_turns", self._max_turns))
        if (truth := ground_truth(self._row)) is not None:
            if isinstance(truth, int | float) or "####" in str(truth):  # SkyRL compares it with text
                truth = str(truth).rpartition("####")[2].replace(",", "").strip()
            for column in ("reward_spec", "reward_model"):
                extras.setdefault(column, {"ground_truth": truth})
        return self._target(env_config=DictConfig(self._args), extras=extras)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row the fields of all the others."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}
