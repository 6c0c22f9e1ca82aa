"""Runs inside vLLM's API server, and carries out each weight sync, and each going to sleep, as a whole.

Driven over HTTP, a sync is several calls, from the pause to the resume. A worker that died
between two would leave the server paused, and one that froze could later label weights that it did
not load. Here they run under one lock, and finish whatever becomes of the caller.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from buffer.errors import ConfigError
from rollout.engines.base import Status, Synced, Update
from rollout.engines.sync import sync_weights
from rollout.engines.vllm.api import (
    ADAPTER,
    ADAPTER_ID,
    CONTROL,
    SCHEDULER,
    RankReply,
    Refusal,
    Refused,
    ServerStatus,
    ServerUser,
    SyncCall,
)
from rollout.engines.vllm.top_logprobs import trim_replies
from rollout.errors import StoreUnavailable, WeightsUnreadable, WrongWeights
from rollout.model.weights.files import is_adapter
from rollout.model.weights.mirror import Fetched, Mirror

T = TypeVar("T")

POLL_SECONDS = 0.005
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
        self._held = ""  # the id of the version in the engine, which the next one's patch applies to
        self._proved = False
        self._label = ""  # as it is between syncs
        self._turn_edges = 0  # how often a turn has begun or ended
        self._asleep = False  # all of its memory is given back
        self._must_wake = False  # some of it may be, which is also so after a failure to sleep or to wake
        self._adapter = ""
        self._overwritten = False  # whether a sync has replaced the weights that the server started with
        self._acting_for: list[ServerUser] = []  # whose hold lasts as long as the turn does
        self._users: dict[ServerUser, float] = {}  # when each worker's hold on this server ends

    async def status(self, caller: ServerUser) -> ServerStatus | Refusal:
        """It takes no lock, so that it answers however long a download takes. It hides our own pauses."""
        if refusal := self._admit(caller):
            return refusal
        edges = self._turn_edges
        label, paused = await asyncio.gather(self._engine.get_weight_version(), self._engine.is_paused())
        self._admit(caller)
        if edges % 2 or edges != self._turn_edges:
            label, paused = self._label, False
        cache = self._engine.vllm_config.cache_config
        model = self._engine.model_config
        status = Status(
            id=self._id,
            label=label,
            dtype=str(model.dtype).removeprefix("torch."),
            max_context=model.max_model_len,
            progress=self._progress() + self._mirror.progress,
            cache_block=cache.block_size if cache.enable_prefix_caching else 0,
            paused=paused and not self._asleep,
            asleep=self._asleep,
        )
        needed = {
            "--logprobs-mode processed_logprobs": model.logprobs_mode == "processed_logprobs",
            "--enable-scale-out": self._args.enable_scale_out,
            "--enable-prompt-tokens-details": self._args.enable_prompt_tokens_details,
            "--worker-extension-cls": self._args.worker_extension_cls,
        }
        missing, vocabulary = [flag for flag, given in needed.items() if not given], model.get_vocab_size()
        max_logprobs = vocabulary if model.max_logprobs < 0 else model.max_logprobs
        scheduling = self._engine.vllm_config.scheduler_config
        urgent_first = (scheduling.policy, scheduling.scheduler_cls) == ("priority", SCHEDULER)
        return ServerStatus(status, missing, max_logprobs, vocabulary, urgent_first)

    async def sync(self, call: SyncCall) -> Synced | Refusal:
        return await asyncio.shield(self._take_turn(call.caller, partial(self._sync, call.update)))

    async def sleep(self, caller: ServerUser) -> dict[str, str] | Refusal:
        return await asyncio.shield(self._take_turn(caller, self._sleep))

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
        for user in [*self._users, *self._acting_for]:
            if user.run_id != caller.run_id:
                return Refusal(
                    "taken", f"serves the live run {user.run_name!r}. Give each run its own server."
                )
        self._users[caller] = now + caller.lease_s
        return None

    async def _take_turn(self, caller: ServerUser, action: Callable[[bool], Awaitable[T]]) -> T | Refusal:
        """Run `action` with the server to itself. It is told whether the server was left paused."""
        async with self._lock:
            if refusal := self._admit(caller):
                return refusal
            self._label, paused = await asyncio.gather(
                self._engine.get_weight_version(), self._engine.is_paused()
            )
            self._acting_for, self._turn_edges = [caller], self._turn_edges + 1
            try:
                return await action(paused and not self._asleep)
            finally:
                self._acting_for, self._turn_edges = [], self._turn_edges + 1
                self._admit(caller)  # renew the hold, which may have run out meanwhile

    async def _sleep(self, left_paused: bool) -> dict[str, str] | Refusal:
        if self._asleep:
            return {}
        # A GPU's engine would report success without the flag, and keep its memory. A CPU's refuses the flag.
        on_cpu = self._engine.vllm_config.device_config.device_type == "cpu"
        if not (on_cpu or self._engine.model_config.enable_sleep_mode):
            return Refusal("wrong_flags", "cannot lend its GPU memory. Start it with --enable-sleep-mode.")
        # Waking resumes generation, which must not happen on weights that a failed sync left behind.
        if left_paused:
            return Refusal("failed", "was left paused, and cannot sleep until a sync has repaired it.")
        self._must_wake = True
        try:
            # Level 1 moves the weights to the host and forgets all KV. Open requests compute theirs again later.
            await self._engine.sleep(level=1, mode="keep")
        except Exception as error:
            return Refusal("failed", f"could not give its GPU memory back: {error}")
        self._asleep = True
        return {}

    async def _wake(self) -> None:
        self._asleep = False
        await self._engine.wake_up()
        self._must_wake = False

    async def _sync(self, update: Update, left_paused: bool) -> Synced | Refusal:
        repair = left_paused or update.prove > self._proved
        try:
            if self._must_wake:
                await self._wake()
            synced = await sync_weights(self, self._label, update, repair=repair)
        except Refused as refused:
            return refused.refusal
        except WrongWeights as error:
            return Refusal("wrong_weights", f"is left paused. {error}")
        except Exception as error:
            return Refusal("failed", f"could not load version {update.label.version}: {error}")
        if synced.paused_seconds:
            self._label, self._proved = synced.label, synced.proved
        return msgspec.structs.replace(synced, adapter=self._adapter)

    async def _on_every_rank(self, step: str, **arguments: object) -> list[Any]:
        """Each rank's result from `RankSync`'s method of that name. A failure on any of them is raised."""
        core, call = (
            self._engine.engine_core,
            ("saltstream", None, (step, msgspec.to_builtins(arguments)), None),
        )
        if hasattr(
            core, "call_utility_all_async"
        ):  # `collective_rpc` returns one data-parallel rank's results
            engines = await core.call_utility_all_async("collective_rpc", *call)
        else:
            engines = [await self._engine.collective_rpc(*call)]
        replies = msgspec.convert([reply for engine in engines for reply in engine], list[RankReply])
        for rank, reply in enumerate(replies):
            if reply.refusal and reply.refusal.refused == "failed":
                raise RuntimeError(f"{reply.refusal.message} (rank {rank})")
            if reply.refusal:
                raise Refused(reply.refusal.refused, reply.refusal.message)
        return [reply.result for reply in replies]

    async def stage(self, update: Update, *, whole: bool) -> Fetched:
        try:
            version = await asyncio.to_thread(self._mirror.fetch, update.path, "" if whole else self._held)
        except WeightsUnreadable as error:
            raise Refused("unreadable", f"cannot load weights. {error}") from None
        except StoreUnavailable as error:
            raise Refused("unreachable", f"cannot fetch weights. {error}") from None
        except ConfigError as error:
            raise Refused("wrong_model", f"cannot fetch weights. {error}") from None
        await self._on_every_rank("prepare", version=version, prove=update.prove)
        while not all(await self._on_every_rank("is_prepared")):
            await asyncio.sleep(POLL_SECONDS)
        if is_adapter(version.newest) and self._overwritten:
            raise Refused(
                "wrong_model", "holds an earlier run's weights, not the adapter's base. Restart it."
            )
        return version

    async def pause(self) -> None:
        await self._engine.pause_generation(mode="keep", clear_cache=False)

    async def load(self, staged: Fetched) -> None:
        self._adapter = ADAPTER if is_adapter(staged.newest) else ""
        self._overwritten |= not self._adapter
        self._held = "" if self._adapter else staged.id
        await self._on_every_rank("load")
        if self._adapter:
            self._offer_adapter()

    async def read_back(self, staged: Fetched) -> list[str]:
        ranks = await self._on_every_rank("read_back")
        return [
            line + (f" on rank {n}" if ranks[1:] else "") for n, lines in enumerate(ranks) for line in lines
        ]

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
            trim_replies()
            app = scope["app"]
            control = Control(
                app.state.engine_client, app.state.args, _tokens_processed, partial(_offer_adapter, app)
            )
            _add_route(app, "status", control.status, ServerUser)
            _add_route(app, "sync", control.sync, SyncCall)
            _add_route(app, "sleep", control.sleep, ServerUser)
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
