"""The harness that plays a verifiers role by default. It chats and calls the task's tools, inside this process.

Verifiers' own harnesses install packages on first use, and start a program for each episode.
"""

import json
from contextlib import AsyncExitStack
from typing import Any, NoReturn

import aiohttp
import verifiers.v1 as vf
from verifiers.v1 import runtimes
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]


class NoSandbox(vf.SubprocessConfig):  # type: ignore[misc]
    """The runtime of a role that was given none."""


class _Refusing(runtimes.SubprocessRuntime):  # type: ignore[misc]
    """A task takes its runtime for a sandbox, and may run the model's code there. So this machine must not stand in."""

    async def start(self) -> None:
        pass

    async def run(self, *_: Any, **__: Any) -> NoReturn:
        raise vf.SandboxError(
            "The task wants to use its sandbox, and has none. Set the role's runtime.type in env.args, such as to "
            "docker, or to subprocess for this machine with no sandbox"
        )

    run_background = open_process = write = _read = run


# Verifiers has plugins for harnesses, and a fixed table of runtimes.
_own_runtime = runtimes._runtime_cls
runtimes._runtime_cls = lambda config: _Refusing if isinstance(config, NoSandbox) else _own_runtime(config)


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        async with AsyncExitStack() as stack:
            servers = {"mcpServers": {name: {"url": url} for name, url in mcp_urls.items()}}
            tools, owners, sessions = await connect_mcp(servers, stack)
            http = await stack.enter_async_context(
                aiohttp.ClientSession(
                    headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout()
                )
            )
            while True:
                request = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                async with http.post(f"{endpoint}/chat/completions", json=request) as response:
                    if not response.ok:
                        return vf.ProgramResult(exit_code=1, stdout="", stderr=await response.text())
                    reply = (await response.json())["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                messages.append(reply)
                for call in reply["tool_calls"]:
                    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                    result = f"Error: there is no such tool. Use one of: {', '.join(owners)}."
                    if name in owners:
                        result = await call_mcp(sessions, owners, name, arguments)
                    messages.append(
                        {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
                    )
