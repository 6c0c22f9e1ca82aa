"""Plays an OpenEnv server's environment. The server says when an episode is done, and its rewards are summed.

An environment whose actions are MCP calls gives the model its tools. In any other, each reply is one action.
"""

import re
import zlib
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from rollout.chat.conversation import Reply
from rollout.chat.image_files import is_pillow
from rollout.chat.messages import Message, Row, as_messages, row_messages
from rollout.errors import EpisodeError
from rollout.limits import as_reward
from rollout.tasks.adapters.functions import FunctionsEnvironment
from rollout.tasks.adapters.openenv_session import BadAction, Outcome, Server
from rollout.tasks.adapters.tool_sets import as_text
from rollout.tasks.agent_apis.forms import Json, tool_schema
from rollout.tasks.task import Task
from rollout.tasks.tools.mcp_server import result_text

SEEDS = 1000  # rows, if the run brings none
_SERVER_FAULTS = ("transport_error", "timeout")


def openenv_task(name: str, url: str, args: dict[str, Any]) -> Task:
    if not url.startswith(("http://", "https://")):
        raise ConfigError(
            f"After openenv: comes a running server's URL, such as http://127.0.0.1:8000, not {url!r}."
        )
    return Task(
        name,
        Server(url),
        args,
        OpenEnvEnvironment,
        parses_replies=True,
        opens_itself=True,
        rows=lambda: [{"seed": seed} for seed in range(SEEDS)],
    )


class _ListedTool(Struct):
    name: str
    description: str
    input_schema: Json


class OpenEnvEnvironment(FunctionsEnvironment):
    _done = _wasted_a_turn = False

    async def play(self) -> None:
        async with self.task.target.session(
            _reset_arguments(self.row, self.task.args), self.caller.timeout_s
        ) as opened:
            self._session, self._first = opened
            await super().play()
        # A bad action costs nothing, since the server never sees it. If the sum so far were the score, a model that is
        # about to lose would do better to run out of turns.
        self.conversation.partly_scored = self._wasted_a_turn and not self._done

    async def reset(self) -> list[Message]:
        if self._first.done:
            raise EpisodeError(f"{self.task.target.name} ended the episode at its reset")
        schema, parts = await self._session.action_schema(), [self._shown(self._first.observation)]
        if _takes_tool_calls(schema):
            listed = (await self._session.step({"type": "list_tools"})).observation.get("tools")
            tools = msgspec.convert(listed, list[_ListedTool])
            self.tools = [tool_schema(tool.name, tool.description, tool.input_schema) for tool in tools]
            self.runners = {tool.name: partial(self._call_tool, tool.name) for tool in tools}
        else:
            self._actions = _Actions(schema)
            parts.append(self._actions.instruction)
        *earlier, last = as_messages(self.row.get("prompt") or "", "The prompt")
        content = "\n\n".join(filter(None, [last["content"], *parts]))
        return row_messages({"prompt": [*earlier, last | {"content": content}]})

    async def step(self, reply: Reply) -> list[Message] | None:
        parsed = await self.conversation.read(reply, self.tools)
        self._acted = False
        if self.tools and parsed.calls != []:
            observations = await self.run_calls(parsed.calls)
        else:
            observations = as_messages(await self._act(parsed.content), "The observation")
        self._wasted_a_turn |= not self._acted
        return None if self._done else observations

    async def _act(self, reply: str) -> str:
        if self.tools:
            return "Error: the episode goes on. Call one of the tools."
        try:
            return self._shown(await self._step(self._actions.read(reply)))
        except BadAction as error:
            return self.conversation.observed(f"Error: {error}")

    async def _call_tool(self, name: str, arguments: Json) -> str:
        if self._done:
            return "Error: the episode is over."
        observation = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if error := observation.get("error"):
            if error.get("error_type") in _SERVER_FAULTS:
                raise EpisodeError(f"{self.task.target.name} failed to run {name}: {error.get('message')}")
            self._wasted_a_turn = True
            return f"Error: {error.get('message')}"
        if isinstance(result := observation.get("result"), dict) and isinstance(result.get("content"), list):
            return result_text(result, f"{self.task.target.name}'s tool {name}", self.conversation.album)
        return as_text(result) if "result" in observation else self._shown(observation)

    async def _step(self, action: Json) -> Json:
        outcome: Outcome = await self._session.step(action)
        self._acted, self._done = True, outcome.done
        self.conversation.add_score(None if outcome.reward is None else as_reward(outcome.reward), {}, {})
        return outcome.observation

    def _shown(self, observation: Json) -> str:
        """Its `metadata` is for people, and may give the answer away."""
        self.conversation.log.add_notes(
            {"metadata": as_text(found)} if (found := observation.get("metadata")) else {}
        )
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        return self.conversation.observed(
            as_text(*fields.values()) if len(fields) == 1 else as_text(fields or "")
        )


def _takes_tool_calls(schema: Json) -> bool:
    """A server takes MCP calls if its action is one of OpenEnv's own two for that, or the base class with no fields."""
    has_fields = schema.get("properties", {}).keys() - {"metadata"}
    return schema.get("title") in (("CallToolAction", "ListToolsAction") if has_fields else ("Action",))


def _reset_arguments(row: Row, args: dict[str, Any]) -> Json:
    """The server takes those that its `reset` names. A group's episodes must start alike, so there is always a seed."""
    # The prompt shows the row's images.
    row = {name: v for name, v in row.items() if not any(map(is_pillow, v if isinstance(v, list) else [v]))}
    columns = {
        name: value
        for name, value in row.items()
        if name not in ("prompt", "env_class") and value is not None
    }
    return {"seed": zlib.crc32(msgspec.json.encode(row)) >> 1} | columns | args


class _Actions:
    """If an action needs only one field, a reply is that field's value. Otherwise it is the action, in JSON."""

    def __init__(self, schema: Json) -> None:
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        self._only = needed[0] if len(needed) == 1 else None
        self._is_text = bool(self._only) and fields.get(self._only, {}).get("type") == "string"
        shown = {key: schema[key] for key in ("required", "$defs") if key in schema} | {"properties": fields}
        wanted = "a JSON object"
        if self._only and len(fields) == 1 and "$defs" not in schema:
            wanted, shown = "the value", fields[self._only]
        self.instruction = f"Reply with only {wanted} of your action. Its schema is {as_text(shown)}"

    def read(self, reply: str) -> Json:
        text = re.sub(r"\A```(?:json)?\n(.*)```\Z", r"\1", reply.strip(), flags=re.DOTALL)
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            value = text
        if isinstance(value, dict) and (not self._only or self._only in value):
            return value
        if not self._only:
            raise BadAction("an action must be a JSON object")
        return {self._only: reply.strip() if self._is_text else value}
