"""Runs inside vLLM's API server, and carries out a weight sync, or going to sleep, as one action.

If a worker drove a sync over HTTP, it would make several calls from the pause to the resume. A worker that died
between two calls would leave the server paused. One that froze could later set the version of weights that it had
not loaded. Here the steps run under one lock, and they finish whatever becomes of the caller.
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
    """Answers our routes, and has the `SyncSteps` of a vLLM server.

    `engine` is vLLM's EngineClient, `args` are its parsed flags, and `progress` counts the tokens that it has
    processed. `offer_adapter` lets requests name the LoRA adapter. A request that named it before it was loaded
    would kill the engine.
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
        # The id of the engine's weights, which the next version's patch must apply to.
        self._held = ""
        self._proved = False
        # The engine's version outside a sync. `status` reports this while a sync is under way.
        self._version = ""
        # This counts each start and each end of a sync or a sleep, so it is odd while one is under way.
        self._starts_and_ends = 0
        # Whether the engine has given all of its GPU memory back.
        self._asleep = False
        # Whether it may have given some back. This stays true after a failure to sleep or to wake.
        self._must_wake = False
        self._adapter = ""
        # Whether a sync has replaced the weights that the server started with.
        self._overwritten = False
        # The caller of the sync or sleep under way. It keeps its hold on the server however long that takes.
        self._acting_for: list[ServerUser] = []
        # When each worker's hold on this server ends.
        self._users: dict[ServerUser, float] = {}

    async def status(self, caller: ServerUser) -> ServerStatus | Refusal:
        """The server's status, in which the pause of a sync under way does not show.

        This takes no lock, so that it answers however long a download takes.
        """
        if refusal := self._admit(caller):
            return refusal
        before = self._starts_and_ends
        version, paused = await asyncio.gather(self._engine.get_weight_version(), self._engine.is_paused())
        self._admit(caller)
        if before % 2 or before != self._starts_and_ends:
            version, paused = self._version, False
        cache = self._engine.vllm_config.cache_config
        model = self._engine.model_config
        status = Status(
            id=self._id,
            version=version,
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
        return await asyncio.shield(self._exclusively(call.caller, partial(self._sync, call.update)))

    async def sleep(self, caller: ServerUser) -> dict[str, str] | Refusal:
        return await asyncio.shield(self._exclusively(caller, self._sleep))

    async def leave(self, caller: ServerUser) -> dict[str, str]:
        # Wait for any sync under way, because its end would renew the caller's hold.
        async with self._lock:
            self._users.pop(caller, None)
        return {}

    def _admit(self, caller: ServerUser) -> Refusal | None:
        """Renew the caller's hold on the server, or refuse if another run has one."""
        # A caller with no run is only checking the server's flags, and takes no hold.
        if not caller.run_id:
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

    async def _exclusively(self, caller: ServerUser, action: Callable[[bool], Awaitable[T]]) -> T | Refusal:
        """Run `action` with the server to itself. `action` is told whether a failure had left the server paused."""
        async with self._lock:
            if refusal := self._admit(caller):
                return refusal
            self._version, paused = await asyncio.gather(
                self._engine.get_weight_version(), self._engine.is_paused()
            )
            self._acting_for, self._starts_and_ends = [caller], self._starts_and_ends + 1
            try:
                return await action(paused and not self._asleep)
            finally:
                self._acting_for, self._starts_and_ends = [], self._starts_and_ends + 1
                # Renew the caller's hold, which may have run out meanwhile.
                self._admit(caller)

    async def _sleep(self, left_paused: bool) -> dict[str, str] | Refusal:
        if self._asleep:
            return {}
        # Without the flag, vLLM on a GPU would report success and keep its memory. On a CPU it refuses the flag.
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
        # Weights that were loaded without a read-back are loaded again if this update asks for one.
        repair = left_paused or (update.prove and not self._proved)
        try:
            if self._must_wake:
                await self._wake()
            synced = await sync_weights(self, self._version, update, repair=repair)
        except Refused as refused:
            return refused.refusal
        except WrongWeights as error:
            return Refusal("wrong_weights", f"is left paused. {error}")
        except Exception as error:
            return Refusal("failed", f"could not load version {update.version.number}: {error}")
        # Without a pause, the engine had that version or a newer one already, and loaded nothing.
        if synced.paused_seconds:
            self._version, self._proved = synced.version, synced.proved
        return msgspec.structs.replace(synced, adapter=self._adapter)

    async def _on_every_rank(self, step: str, **arguments: object) -> list[Any]:
        """Call `RankSync`'s method `step` on every rank, and return the results. Any rank's failure is raised."""
        core = self._engine.engine_core
        call = ("saltstream", None, (step, msgspec.to_builtins(arguments)), None)
        # With data parallelism, `collective_rpc` would return the results of only one of the engines.
        if hasattr(core, "call_utility_all_async"):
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
        # Within a run the vision tower never changes, but the server's last run may have had another.
        await self._engine.reset_encoder_cache()

    async def set_version(self, version: str) -> None:
        await self._engine.update_weight_version(version)

    async def resume(self) -> None:
        # If resuming fails, `status` reports the pause, and a worker repairs it.
        with suppress(Exception):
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
    """Adds our routes to vLLM's server when the first request arrives.

    It is given as `--middleware`, which is vLLM's only hook that needs no installed plugin.
    """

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
