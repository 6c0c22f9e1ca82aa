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
from functools import partial
from typing import Any

import msgspec

from buffer.errors import ConfigError
from rollout.engines.base import Status, Synced, Update
from rollout.engines.vllm_api import ADAPTER, ADAPTER_ID, CONTROL, Caller, Refusal, ServerStatus, SyncCall
from rollout.errors import StoreUnavailable, WeightsUnreadable
from rollout.salt import Label, plan_sync
from rollout.weights.files import is_adapter
from rollout.weights.mirror import Mirror

BROKEN = "broken"
_PROGRESS = ("vllm:generation_tokens", "vllm:prompt_tokens")


class Control:
    """`engine` is vLLM's EngineClient, `args` its parsed flags, and `progress` a token counter.

    `offer_adapter` lets requests name the adapter. Before it is loaded, one that did would kill the engine.
    """

    def __init__(
        self,
        engine: Any,
        args: Any,
        progress: Callable[[], int],
        offer_adapter: Callable[[], None] = lambda: None,
    ) -> None:
        self._offer_adapter = offer_adapter
        self._engine = engine
        self._args = args
        self._progress = progress
        self._id = secrets.token_hex(6)
        self._lock = asyncio.Lock()
        self._mirror = Mirror()
        self._adapter = ""
        self._overwritten = False  # the weights that the server started with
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
            return Synced(current, adapter=self._adapter)
        path = await self._stage(update.path)
        if isinstance(path, Refusal):
            return path

        flush = plan == "load_and_flush"
        try:
            await engine.pause_generation(mode="keep", clear_cache=False)
            began = time.monotonic()
            await engine.update_weight_version(BROKEN)  # stands if anything below fails
            self._adapter = ADAPTER if is_adapter(path) else ""
            self._overwritten |= not self._adapter
            for problem in await engine.collective_rpc("saltstream_load", args=(path,)):
                if problem:
                    raise RuntimeError(problem)
            if self._adapter:
                self._offer_adapter()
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
        return Synced(str(update.label), time.monotonic() - began, flush, self._adapter)

    async def _stage(self, location: str) -> str | Refusal:
        """A local folder that is safe to load. Generation goes on meanwhile."""
        try:
            path = await asyncio.to_thread(self._mirror.fetch, location)
        except WeightsUnreadable as error:
            return Refusal("unreadable", f"cannot load weights. {error}")
        except StoreUnavailable as error:
            return Refusal("unreachable", f"cannot fetch weights. {error}")
        except ConfigError as error:
            return Refusal("wrong_model", f"cannot fetch weights. {error}")
        for problem in await self._engine.collective_rpc("saltstream_check", args=(path,)):
            if problem:
                return msgspec.convert(problem, Refusal)
        if is_adapter(path) and self._overwritten:
            return Refusal(
                "wrong_model", "holds an earlier run's weights, not the adapter's base. Restart it."
            )
        return path


def _tokens_processed() -> int:
    from prometheus_client import REGISTRY

    names = [f"{name}_total" for name in _PROGRESS]
    samples = (s for family in REGISTRY.restricted_registry(names).collect() for s in family.samples)
    return int(sum(sample.value for sample in samples))


def _offer_adapter(app: Any) -> None:
    from vllm.lora.request import LoRARequest

    app.state.openai_serving_models.lora_requests[ADAPTER] = LoRARequest(ADAPTER, ADAPTER_ID, ADAPTER)


class Routes:
    """For `--middleware`, the one hook into the app that needs no installed plugin."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._inner = app
        self._added = False

    async def __call__(self, scope: dict[str, Any], receive: object, send: object) -> None:
        if scope["type"] == "http" and not self._added:
            self._added = True
            app = scope["app"]
            control = Control(
                app.state.engine_client, app.state.args, _tokens_processed, partial(_offer_adapter, app)
            )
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
