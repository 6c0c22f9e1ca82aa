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
from rollout.engines.sync import sync_weights
from rollout.engines.vllm.api import ADAPTER, ADAPTER_ID, CONTROL, Refusal, ServerStatus, ServerUser, SyncCall
from rollout.errors import StoreUnavailable, WeightsUnreadable
from rollout.weights.files import is_adapter
from rollout.weights.mirror import Mirror

_PROGRESS = ("vllm:generation_tokens", "vllm:prompt_tokens")


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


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
        self._overwritten = False  # whether a sync has replaced the weights that the server started with
        self._users: dict[ServerUser, float] = {}  # when each worker's hold on this server ends

    async def status(self, caller: ServerUser) -> ServerStatus | Refusal:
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

    async def leave(self, caller: ServerUser) -> dict[str, str]:
        async with self._lock:  # wait for a sync under way, which would renew the caller's hold
            self._users.pop(caller, None)
        return {}

    def _admit(self, caller: ServerUser) -> Refusal | None:
        """Renew the caller's hold on the server, or refuse if another run has one."""
        if not caller.run_id:  # a preflight check, which takes no hold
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
                self._admit(call.caller)  # renew the hold, which may have run out during the load

    async def _apply(self, update: Update) -> Synced | Refusal:
        label, paused = await asyncio.gather(self._engine.get_weight_version(), self._engine.is_paused())
        try:
            synced = await sync_weights(self, label, update, repair=paused)
        except _Refused as refused:
            return refused.refusal
        except Exception as error:
            return Refusal("failed", f"could not load version {update.label.version}: {error}")
        return msgspec.structs.replace(synced, adapter=self._adapter)

    async def stage(self, location: str) -> str:
        """Fetch and check a version. Returns a local folder that is safe to load."""
        try:
            path = await asyncio.to_thread(self._mirror.fetch, location)
        except WeightsUnreadable as error:
            raise _Refused(Refusal("unreadable", f"cannot load weights. {error}")) from None
        except StoreUnavailable as error:
            raise _Refused(Refusal("unreachable", f"cannot fetch weights. {error}")) from None
        except ConfigError as error:
            raise _Refused(Refusal("wrong_model", f"cannot fetch weights. {error}")) from None
        for problem in filter(None, await self._engine.collective_rpc("saltstream_check", args=(path,))):
            raise _Refused(msgspec.convert(problem, Refusal))
        if is_adapter(path) and self._overwritten:
            raise _Refused(
                Refusal("wrong_model", "holds an earlier run's weights, not the adapter's base. Restart it.")
            )
        return path

    async def pause(self) -> None:
        await self._engine.pause_generation(mode="keep", clear_cache=False)

    async def load(self, staged: str) -> None:
        self._adapter = ADAPTER if is_adapter(staged) else ""
        self._overwritten |= not self._adapter
        for problem in filter(None, await self._engine.collective_rpc("saltstream_load", args=(staged,))):
            raise RuntimeError(problem)
        if self._adapter:
            self._offer_adapter()

    async def flush(self) -> None:
        if not await self._engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RuntimeError("the prefix cache was not flushed")

    async def set_label(self, label: str) -> None:
        await self._engine.update_weight_version(label)

    async def resume(self) -> None:
        with suppress(Exception):  # if this fails, `status` reports the pause and a worker repairs it
            await self._engine.resume_generation()


def _tokens_processed() -> int:
    from prometheus_client import REGISTRY

    names = [f"{name}_total" for name in _PROGRESS]
    samples = (s for family in REGISTRY.restricted_registry(names).collect() for s in family.samples)
    return int(sum(sample.value for sample in samples))


def _offer_adapter(app: Any) -> None:
    from vllm.lora.request import LoRARequest

    app.state.openai_serving_models.lora_requests[ADAPTER] = LoRARequest(ADAPTER, ADAPTER_ID, ADAPTER)


class Routes:
    """Adds our routes on the first request. It is a `--middleware`, the only hook that needs no installed plugin."""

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
            _add_route(app, "status", control.status, ServerUser)
            _add_route(app, "sync", control.sync, SyncCall)
            _add_route(app, "leave", control.leave, ServerUser)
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
