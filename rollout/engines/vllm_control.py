"""Runs inside vLLM's API server, and carries out each weight sync as a whole.

Driven over HTTP, a sync is five calls: pause, load, flush, label, resume. A worker that died
between two would leave the server paused, and one that froze could later label weights that it did
not load. Here the five run under one lock, and finish whatever becomes of the caller.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from rollout.engines.base import Status, Synced, Update
from rollout.engines.vllm_api import CONTROL, Caller, Refusal, ServerStatus, SyncCall
from rollout.salt import Label, plan_sync

BROKEN = "broken"
_PROGRESS = ("vllm:generation_tokens", "vllm:prompt_tokens")


class Control:
    """`engine` is vLLM's EngineClient, `args` its parsed flags, and `progress` a token counter."""

    def __init__(self, engine: Any, args: Any, progress: Callable[[], int]) -> None:
        self._engine = engine
        self._args = args
        self._progress = progress
        self._id = secrets.token_hex(6)
        self._lock = asyncio.Lock()
        self._users: dict[Caller, float] = {}  # when each one's hold ends

    async def status(self, caller: Caller) -> ServerStatus | Refusal:
        async with self._lock:
            if refusal := self._admit(caller):
                return refusal
            label, paused = await asyncio.gather(self._engine.get_weight_version(), self._engine.is_paused())
            self._admit(caller)
        model = self._engine.model_config
        status = Status(
            id=self._id,
            label=label,
            dtype=str(model.dtype).removeprefix("torch."),
            max_context=model.max_model_len,
            progress=self._progress(),
            paused=paused,
        )
        needed = {
            "--logprobs-mode processed_logprobs": model.logprobs_mode == "processed_logprobs",
            "--enable-scale-out": self._args.enable_scale_out,
            "--enable-prompt-tokens-details": self._args.enable_prompt_tokens_details,
            "--worker-extension-cls": self._args.worker_extension_cls,
        }
        return ServerStatus(status, [flag for flag, given in needed.items() if not given])

    async def sync(self, call: SyncCall) -> Synced | Refusal:
        return await asyncio.shield(self._sync(call))

    async def leave(self, caller: Caller) -> dict[str, str]:
        async with self._lock:  # after the caller's last sync, which would renew its hold
            self._users.pop(caller, None)
        return {}

    def _admit(self, caller: Caller) -> Refusal | None:
        if not caller.run_id:  # only looking
            return None
        now = time.monotonic()
        self._users = {user: until for user, until in self._users.items() if until > now}
        for user in self._users:
            if user.run_id != caller.run_id:
                return Refusal(
                    "taken", f"serves the live run {user.run_name!r}. Give each run its own server."
                )
        self._users[caller] = now + caller.lease_s
        return None

    async def _sync(self, call: SyncCall) -> Synced | Refusal:
        async with self._lock:
            if refusal := self._admit(call.caller):
                return refusal
            try:
                return await self._apply(call.update)
            finally:
                self._admit(call.caller)  # a load can outlast the hold

    async def _apply(self, update: Update) -> Synced | Refusal:
        engine = self._engine
        current, paused = await asyncio.gather(engine.get_weight_version(), engine.is_paused())
        plan = plan_sync(Label.parse(current), update.label, update.last_flush, repair=paused)
        if plan == "keep":
            return Synced(current)
        for problem in await engine.collective_rpc("saltstream_check", args=(update.path,)):
            if problem:
                return msgspec.convert(problem, Refusal)

        flush = plan == "load_and_flush"
        try:
            await engine.pause_generation(mode="keep", clear_cache=False)
            began = time.monotonic()
            await engine.update_weight_version(BROKEN)  # stands if anything below fails
            for problem in await engine.collective_rpc("saltstream_load", args=(update.path,)):
                if problem:
                    raise RuntimeError(problem)
            if flush and not await engine.reset_prefix_cache(
                reset_running_requests=True, reset_connector=True
            ):
                raise RuntimeError("the prefix cache was not flushed")
            await engine.update_weight_version(str(update.label))
        except Exception as error:
            return Refusal("failed", f"could not load version {update.label.version}: {error}")
        finally:
            with suppress(Exception):  # if this fails too, `status` reports the pause
                await engine.resume_generation()
        return Synced(str(update.label), time.monotonic() - began, flush)


def _tokens_processed() -> int:
    from prometheus_client import REGISTRY

    names = [f"{name}_total" for name in _PROGRESS]
    samples = (s for family in REGISTRY.restricted_registry(names).collect() for s in family.samples)
    return int(sum(sample.value for sample in samples))


class Routes:
    """For `--middleware`, the one hook into the app that needs no installed plugin."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._inner = app
        self._added = False

    async def __call__(self, scope: dict[str, Any], receive: object, send: object) -> None:
        if scope["type"] == "http" and not self._added:
            self._added = True
            app = scope["app"]
            control = Control(app.state.engine_client, app.state.args, _tokens_processed)
            _add_route(app, "status", control.status, Caller)
            _add_route(app, "sync", control.sync, SyncCall)
            _add_route(app, "leave", control.leave, Caller)
        await self._inner(scope, receive, send)


def _add_route(app: Any, name: str, handler: Callable[[Any], Awaitable[object]], body: type) -> None:
    from fastapi import Response

    async def endpoint(request: Any) -> Any:
        try:
            call: object = msgspec.json.decode(await request.body(), type=body)
        except msgspec.DecodeError as error:
            return Response(str(error), 400)
        reply = await handler(call)
        status = 409 if isinstance(reply, Refusal) else 200
        return Response(msgspec.json.encode(reply), status, media_type="application/json")

    app.router.add_route(f"{CONTROL}/{name}", endpoint, methods=["POST"])
