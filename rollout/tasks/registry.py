"""From a task's name to the task, and from a row to the task that plays it."""

import difflib
import inspect
from functools import partial
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings, RewardWeights
from rollout.tasks.adapters import skyrl
from rollout.tasks.adapters.agent import AgentEnvironment
from rollout.tasks.adapters.classes import ClassEnvironment
from rollout.tasks.adapters.functions import FunctionsEnvironment
from rollout.tasks.adapters.openenv import openenv_task
from rollout.tasks.adapters.tool_sets import ToolsEnvironment
from rollout.tasks.adapters.verifiers_tasks import verifiers_task
from rollout.tasks.loading import load_object
from rollout.tasks.reward_forms import TRANSCRIPT, is_trl, takes_messages, takes_reasoning
from rollout.tasks.rewards import Reward, named_rewards, own_reward
from rollout.tasks.task import Task
from rollout.tasks.tools.declared import Tools, class_of

BUILT_IN = {
    "stock": "rollout.tasks.builtin.stock:Stock",
    "gsm8k": "rollout.tasks.builtin.gsm8k:Gsm8k",
    "none": "rollout.tasks.builtin.none:no_reward",
}
FORMS = (
    "a reward function such as reward(completion, row), a list of those, an agent(row, base_url), a class with a step "
    "method, a class in the form of TRL's environment_factory, or rollout.Tools"
)


def load_task(
    name: str, args: dict[str, Any], workdir: str, weights: RewardWeights = None, groups: bool | None = None
) -> Task:
    """What the name points to decides the form of the task. `groups` is `env.group_rewards`."""
    if ":" not in name and name not in BUILT_IN:
        near = difflib.get_close_matches(name, BUILT_IN, 1)
        raise ConfigError(
            f"A task's name must be {', '.join(BUILT_IN)}, module:attr, file.py:attr, openenv:<url>, "
            f"verifiers:<id> or skyrl:<id>, not {name!r}." + (f" Did you mean {near[0]}?" if near else "")
        )
    match name.partition(":"):
        case "skyrl", _, env_id:
            return Task(name, skyrl.registered(env_id), args, skyrl.SkyrlEnvironment)
        case "openenv", _, url:
            return openenv_task(name, url, args)
        case "verifiers", _, taskset:
            return verifiers_task(name, taskset, args, workdir)
    target = load_object("env.name", BUILT_IN.get(name, name), workdir)

    if skyrl.is_skyrl_class(target):
        return Task(name, target, args, skyrl.SkyrlEnvironment)

    if inspect.isclass(target) and hasattr(target, "step"):
        _check_call(name, target, ["row"], args)
        parses = callable(target.step) and takes_reasoning(target.step)
        return Task(
            name, target, args, ClassEnvironment, parses_replies=parses, opens_itself=hasattr(target, "reset")
        )

    if class_of(target):
        _check_call(name, target, [], args)
        try:
            toolset = Tools([partial(target, **args)])
        except (TypeError, ValueError, NameError) as error:
            raise ConfigError(
                f"{name} has no step method, and its methods cannot be tools: {error}. Give {FORMS}."
            ) from None
        return _tools_task(name, target, args, toolset, weights, groups)

    if isinstance(target, Tools):
        return _tools_task(name, target, args, target, weights, groups)

    if not (functions := _functions(target)):
        raise ConfigError(f"{name} must be {FORMS}.")

    if callable(target) and _is_agent(target):
        _check_call(name, target, ["row", "base_url"], args)
        return Task(name, target, args, AgentEnvironment, parses_replies=True, opens_itself=True)

    if any(map(_takes_no_reply, functions)):
        raise ConfigError(
            f"{name} takes neither a completion nor a base_url, and its first parameter would get the reply. "
            f"It must be {FORMS}."
        )

    rewards = named_rewards(functions, weights, name, groups=groups is not False)
    parses = any(takes_messages(function) or takes_reasoning(function) for function in functions)
    return Task(name, target, args, FunctionsEnvironment, rewards, parses_replies=parses)


def _tools_task(
    name: str, target: Any, args: dict[str, Any], toolset: Tools, weights: RewardWeights, groups: bool | None
) -> Task:
    own, functions = toolset.tool_class, _functions(toolset.reward)
    if not functions and not (own and own.get_reward and toolset.reward is None):
        raise ConfigError(
            f"{name} must give Tools a reward function or a list of them, not {toolset.reward!r:.80}."
            if isinstance(target, Tools)
            else f"{name} has neither step nor get_reward. Add one, or name rollout.Tools([the class], a reward)."
        )
    if any(map(_takes_no_reply, functions)):
        raise ConfigError(
            f"In a reward of {name}, the first parameter would get the reply, but its name asks for something else. "
            "Put a parameter `completion` before it."
        )
    # Unless asked otherwise, a reward runs on its episode's thread, where it can read what the tools left.
    rewards = named_rewards(functions, weights, name, groups=bool(groups))
    if own and own.get_reward:
        rewards.append(own_reward(own.kind.__name__, own.get_reward, weights))
    return Task(
        name,
        target,
        args,
        ToolsEnvironment,
        rewards,
        toolset.schemas or None,
        parses_replies=True,
        opens_itself=bool(own and own.has_reset),
        toolset=toolset,
    )


def _takes_no_reply(function: Any) -> bool:
    """A reward function's first parameter gets the reply, unless another is named for it. These two ask for more."""
    names = list(inspect.signature(function).parameters)
    return names[:1] in (["row"], [TRANSCRIPT]) and not (
        {"completion", "solution_str"} & {*names} or is_trl(function)
    )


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
