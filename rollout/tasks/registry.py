"""From a task's name to the task, and from a row to the task that plays it."""

import difflib
import inspect
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings, RewardWeights
from rollout.tasks.adapters import skyrl
from rollout.tasks.adapters.agent import AgentEnvironment
from rollout.tasks.adapters.classes import ClassEnvironment
from rollout.tasks.adapters.functions import FunctionsEnvironment
from rollout.tasks.loading import load_object
from rollout.tasks.reward_forms import is_trl, takes_reasoning
from rollout.tasks.rewards import Reward, named_rewards
from rollout.tasks.task import Task
from rollout.tasks.tools import Tools

BUILT_IN = {
    "stock": "rollout.tasks.builtin.stock:Stock",
    "gsm8k": "rollout.tasks.builtin.gsm8k:Gsm8k",
    "none": "rollout.tasks.builtin.none:no_reward",
}


def load_task(
    name: str, args: dict[str, Any], workdir: str, weights: RewardWeights = None, groups: bool | None = None
) -> Task:
    """What the name points to decides the form of the task. `groups` is `env.group_rewards`."""
    if ":" not in name and name not in BUILT_IN:
        near = difflib.get_close_matches(name, BUILT_IN, 1)
        raise ConfigError(
            f"A task's name must be {', '.join(BUILT_IN)}, module:attr, file.py:attr or skyrl:<id>, not {name!r}."
            + (f" Did you mean {near[0]}?" if near else "")
        )
    if name.startswith("skyrl:"):
        return Task(name, skyrl.registered(name.removeprefix("skyrl:")), args, skyrl.SkyrlEnvironment)
    target = load_object("env.name", BUILT_IN.get(name, name), workdir)

    if skyrl.is_skyrl_class(target):
        return Task(name, target, args, skyrl.SkyrlEnvironment)

    if inspect.isclass(target) and hasattr(target, "step"):
        _check_call(name, target, ["row"], args)
        parses = callable(target.step) and takes_reasoning(target.step)
        return Task(
            name, target, args, ClassEnvironment, parses_replies=parses, opens_itself=hasattr(target, "reset")
        )

    if isinstance(target, Tools):
        if not (functions := _functions(target.reward)):
            raise ConfigError(
                f"{name} must give Tools a reward function or a list of them, not {target.reward!r:.80}."
            )
        # Unless asked otherwise, a reward runs on its episode's thread, where it can read what the tools left.
        rewards = named_rewards(functions, weights, name, groups=bool(groups))
        return Task(name, target, args, FunctionsEnvironment, rewards, target.schemas, parses_replies=True)

    if inspect.isclass(target) or not (functions := _functions(target)):
        raise ConfigError(f"{name} must be a class with a step method, a reward function, an agent or Tools.")

    if callable(target) and _is_agent(target):
        _check_call(name, target, ["row", "base_url"], args)
        return Task(name, target, args, AgentEnvironment, parses_replies=True, opens_itself=True)

    rewards = named_rewards(functions, weights, name, groups=groups is not False)
    parses = any(is_trl(function) or takes_reasoning(function) for function in functions)
    return Task(name, target, args, FunctionsEnvironment, rewards, parses_replies=parses)


def _functions(target: Any) -> list[Any]:
    """Empty unless it is a function, or a list of functions."""
    functions = list(target) if isinstance(target, list | tuple) else [target]
    return functions if all(map(callable, functions)) else []


def _is_agent(function: Any) -> bool:
    """An agent's documented signature is (row, base_url), where the second name only has to contain `url`."""
    names = list(inspect.signature(function).parameters)
    return len(names) > 1 and "url" in names[1].lower() and "completion" not in names and not is_trl(function)


def _check_call(name: str, target: Any, positional: list[str], args: dict[str, Any]) -> None:
    try:
        inspect.signature(target).bind(*positional, **args)
    except TypeError as error:
        call = ", ".join([*positional, *(f"{key}=..." for key in args)])
        raise ConfigError(f"Cannot call {name}({call}): {error}. Correct it, or env.args.") from None


class Tasks:
    """A run's tasks: the one in `env.name`, or else the one that each row names in `env_class`.

    A row can choose among built-ins, SkyRL's ids and `env.routes`. It can never name code to import.
    """

    def __init__(self, settings: EnvSettings, workdir: str) -> None:
        self._settings = settings
        self._workdir = workdir
        self._loaded: dict[tuple[str, str], Task] = {}
        self.only = self._task(settings.name, settings.args) if settings.name else None
        for key, value in settings.args.items():
            if not self.only and not isinstance(value, dict):
                raise ConfigError(
                    f"env.args.{key} has no task. Set env.name, or write env.args.<env_class>.{key}."
                )
        for route, name in settings.routes.items():
            self._load(route, name)
        self._check_weights()

    def loaded(self) -> list[Task]:
        """A task that only rows name is not among these until `of` has met such a row."""
        return [self.only] if self.only else list(self._loaded.values())

    def rewards(self) -> list[Reward]:
        return [reward for task in self.loaded() for reward in task.rewards]

    def of(self, row: Row) -> Task:
        if self.only:
            return self.only
        route = row.get("env_class")
        if not isinstance(route, str) or not route:
            raise EpisodeError("It names no task. Set env.name, or give each row an env_class")
        if route in self._settings.routes:
            return self._load(route, self._settings.routes[route])
        if ":" in route.removeprefix("skyrl:"):
            raise EpisodeError(f"A row cannot name code to import. Give {route!r} a short name in env.routes")
        # SkyRL has a gsm8k too, and only its rows have a reward_spec.
        built_in = route in BUILT_IN and not row.get("reward_spec")
        return self._load(route, route if built_in else f"skyrl:{route.removeprefix('skyrl:')}")

    def _check_weights(self) -> None:
        weights, names = self._settings.reward_weights, [reward.name for reward in self.rewards()]
        if weights and not names:
            raise ConfigError(
                "env.reward_weights weighs reward functions, and the task has none. Leave it out, or point "
                "env.name to a list of functions."
            )
        lists = {tuple(reward.name for reward in task.rewards) for task in self.loaded() if task.rewards}
        if isinstance(weights, list) and len(lists) > 1:
            raise ConfigError(
                "env.reward_weights is a list, and the tasks have different reward functions, so its order is "
                f"ambiguous. Give a table by name, from: {', '.join(dict.fromkeys(names))}."
            )
        if isinstance(weights, dict) and (unknown := sorted(weights.keys() - names)):
            raise ConfigError(
                f"env.reward_weights names {unknown[0]!r}, which is no reward function. Use: {', '.join(names)}."
            )

    def _load(self, route: str, name: str) -> Task:
        if (route, name) not in self._loaded:
            self._loaded[route, name] = self._task(name, self._settings.args.get(route, {}))
        return self._loaded[route, name]

    def _task(self, name: str, args: dict[str, Any]) -> Task:
        settings = self._settings
        return load_task(name, args, self._workdir, settings.reward_weights, settings.group_rewards)
