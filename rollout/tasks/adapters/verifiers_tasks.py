"""A task set of the `verifiers` package, played as an agent whose roles are the environment's agents.

`env.args` are the environment's config. Left to itself, verifiers would run on a hosted service, send judges' calls
there, and give the model a shell. We replace those defaults, so that each happens only if `env.args` asks for it.
"""

import copy
import os
import sys
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.tasks.adapters.agent import AgentEnvironment
from rollout.tasks.task import Task

ROWS = 1000  # of a task set that has no end
HARNESS = "saltstream_chat"  # verifiers finds a harness by the name of a top-level module
# Any client that names no address gets this one. It leads nowhere, and shows in the error of a judge that uses it.
NO_ADDRESS = "unset://give-this-client-a-base_url"
INSTALL = (
    'Run: pip install "verifiers==0.4.*". It pins openai and mcp. If that conflicts with another package, add '
    "--target vf to the command, and run with PYTHONPATH=vf"
)


def verifiers_task(name: str, taskset: str, args: dict[str, Any], workdir: str) -> Task:
    address = os.environ["PRIME_INFERENCE_URL"] = os.environ.get("PRIME_INFERENCE_URL") or NO_ADDRESS
    try:
        from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL, BaseClientConfig

        from rollout.tasks.adapters import verifiers_harness
    except ImportError as error:
        raise ConfigError(f"{name} needs verifiers 0.4 ({error}). {INSTALL}.") from None
    _replace_default_address(BaseClientConfig, DEFAULT_PRIME_INFERENCE_URL, address)
    sys.modules[HARNESS] = verifiers_harness
    if workdir not in sys.path:
        sys.path.append(workdir)
    try:
        agent = _Agent(taskset, args)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Cannot load {name} with these env.args. {type(error).__name__}: {error}"
        ) from None
    return Task(
        name, agent.play, {}, AgentEnvironment, parses_replies=True, opens_itself=True, rows=agent.rows
    )


def _replace_default_address(config: Any, hosted: str, address: str) -> None:
    """In this class of config and all below it. A reward may create a client of any of them, which we never see."""
    field = config.model_fields["base_url"]
    if isinstance(field.default, str) and hosted in field.default:
        field.default = field.default.replace(hosted, address)
        config.model_rebuild(force=True)
    for subclass in config.__subclasses__():
        _replace_default_address(subclass, hosted, address)


class _Agent:
    def __init__(self, taskset: str, args: dict[str, Any]) -> None:
        import verifiers.v1 as vf

        given = copy.deepcopy(args)
        self._count = given.pop("rows", None)
        given["taskset"] = given.get("taskset", {}) | {"id": taskset}
        if "retries" in given:
            raise ConfigError("env.args.retries would have no effect. Remove it, and see env.retries.")
        # The names of the roles, and the author's choices for them, are known only once the config is resolved.
        config, self._roles = vf.resolve_env_config(copy.deepcopy(given)), []
        for role, harness in config.agent_harnesses().items():
            if getattr(config, role).client is None:
                self._roles.append(role)
            given[role] = _safe_role(role, getattr(config, role), harness.id, given.get(role, {}))
        config = vf.resolve_env_config(copy.deepcopy(given))
        _refuse_hosted(config, given)
        for role, harness in config.agent_harnesses().items():
            if harness.id == HARNESS:
                getattr(config, role).runtime = sys.modules[HARNESS].NoSandbox()
        self._env = vf.load_environment(config)

    def rows(self) -> list[Row]:
        tasks = self._env.taskset
        count = self._count or (None if tasks.bounded else ROWS)
        return [
            {"task": task.data.model_dump(mode="json")} for task in (tasks.take(count) if count else tasks)
        ]

    async def play(self, row: Row, base_url: str) -> dict[str, Any]:
        import verifiers.v1 as vf

        kind = self._env.taskset.task_type()
        task = kind(kind.data_type().model_validate(row["task"]), self._env.config.taskset.task)
        context = vf.ModelContext(
            "policy", vf.EvalClientConfig(base_url=base_url, api_key_var="SALTSTREAM_NO_KEY")
        )
        # Its relay keeps a client for each address until it stops, and we have an address for each episode.
        env = copy.copy(self._env)
        async with env.serving():
            episode = await env.run_episode(task, context)
        if not env.complete(episode):
            errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
            raise EpisodeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        return _result({role: traces for role, traces in episode.by_agent.items() if role in self._roles})


def _safe_role(role: str, config: Any, harness: str, given: dict[str, Any]) -> dict[str, Any]:
    """A role's settings. Unless they name a runtime, the role only chats and calls the task's tools."""
    safe: dict[str, Any] = {}
    if config.client is None:
        if config.model is not None:
            raise ConfigError(
                f"The role {role} asks for the model {config.model}, and the model in training would answer for it. "
                f"Set env.args.{role}.client.base_url."
            )
        safe["model"] = role
    if config.retries.max_retries or config.retries.rules:
        raise ConfigError(
            f"A retried run's replies would get the retry's reward. Turn env.args.{role}.retries off."
        )
    if "type" not in given.get("runtime", {}):
        if harness not in ("bash", "null") or given.get("harness", {}).get("id") == "bash":
            raise ConfigError(
                f"The harness {harness} runs commands. Say where in env.args.{role}.runtime.type, such as docker, or "
                "subprocess for this machine with no sandbox."
            )
        safe |= {"runtime": {"type": "subprocess"}, "harness": {"id": HARNESS}}
    return given | safe


def _refuse_hosted(config: Any, given: dict[str, Any]) -> None:
    import verifiers.v1 as vf
    from verifiers.v1.runtimes import runtime_is_local

    for path, part in _parts(config, ()):
        setting, named = ".".join(["env.args", *map(str, path)]), given
        for key in path:
            named = (dict(enumerate(named)) if isinstance(named, list) else named).get(key, {})
        allowed = {os.environ["PRIME_INFERENCE_URL"], named.get("base_url")} - {NO_ADDRESS}
        if isinstance(part, vf.BaseClientConfig) and part.base_url not in allowed:
            raise ConfigError(f"{setting} would call a hosted model. Name it, or another, in its base_url.")
        if path[-1:] == ("runtime",) and not runtime_is_local(part) and "type" not in named:
            raise ConfigError(
                f"{setting} would use the hosted service {part.type}. Choose one in {setting}.type."
            )


def _parts(config: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every table in a config, with its path."""
    if is_table := hasattr(type(config), "model_fields"):
        yield path, config
    pairs = config if is_table else config.items() if isinstance(config, dict) else ()
    for key, part in enumerate(config) if isinstance(config, list) else pairs:
        yield from _parts(part, (*path, key))


def _result(traces: dict[str, list[Any]]) -> dict[str, Any]:
    """An agent's result. The score is the mean over the trained roles, and each named reward becomes a metric."""
    roles: dict[str, float | None] = {}
    logged: dict[str, Any] = {}
    for role, own in traces.items():
        if any(trace.is_timeout and None in trace.rewards.values() for trace in own):
            raise EpisodeError(f"The role {role} timed out before all of its rewards were known")
        rewards = {trace.reward for trace in own if trace.agent.trainable and any(trace.rewards.values())}
        if len(rewards) > 1:
            raise EpisodeError(
                f"The role {role} ran several times with different rewards, and a role has only one"
            )
        roles[role], prefix = next(iter(rewards), None), f"{role}/" if len(traces) > 1 else ""
        for trace in own:
            scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
            texts = {name: value for name, value in trace.info.items() if isinstance(value, str)}
            given = texts | trace.metrics | scores
            logged |= {prefix + name: value for name, value in given.items() if value is not None}
    trained = [reward for reward in roles.values() if reward is not None]
    return logged | {"score": fmean(trained) if trained else None, "roles": roles if len(roles) > 1 else None}
