"""An engine inside the worker, on a Hugging Face model, for machines without vLLM.

Forward passes, syncs and probes take turns on one thread, so a sync falls between two passes and
the scheduler needs no lock.
"""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import torch
import transformers

from buffer.errors import ConfigError, SaltstreamError
from rollout.cpu_linear import speed_up_inference
from rollout.engines.base import Completion, Request, Status, Synced, Update
from rollout.engines.forward import KVStore, compute, sample
from rollout.engines.lora import Adapter, attach, read_adapter
from rollout.engines.scheduler import Job, Scheduler, Work
from rollout.errors import EpisodeError, WeightsUnreadable
from rollout.models import best_device, head_logits, load_model, why_unsupported
from rollout.salt import Label, plan_sync
from rollout.settings import Dtype
from rollout.weights.files import check_folder, is_adapter
from rollout.weights.mirror import Mirror

T = TypeVar("T")

GATHER_SECONDS = 0.003  # lets a group's requests arrive together at an idle engine


def check_servable(config: Any) -> None:
    if reason := why_unsupported(config):
        raise ConfigError(f"The embedded engine cannot serve this model: {reason}. Use vLLM (engine.urls).")


@dataclass(frozen=True)
class _Staged:
    model: Any
    adapter: Adapter
    base: str | None = None  # the name of the model under the adapter


class EmbeddedEngine:
    """It has no model until its first sync. Stop strings need `decode`."""

    name = "embedded"

    def __init__(
        self,
        dtype: Dtype,
        max_context: int,
        cache_tokens: int,
        decode: Callable[[list[int]], str] | None = None,
    ) -> None:
        slots = max(cache_tokens, max_context)
        self._dtype = dtype
        self._max_context = max_context
        self._device = best_device()
        self._decode = decode
        self._id = secrets.token_hex(6)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._scheduler = Scheduler(slots)
        self._store = KVStore(slots)
        self._model: Any = None
        self._mirror = Mirror()
        self._base: str | None = None
        self._detach: list[Callable[[], None]] = []
        self._label = ""
        self._passes = 0
        self._arrived: list[Job] = []
        self._replies: dict[Job, asyncio.Future[Completion]] = {}
        self._runner: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        if len(request.tokens) + request.max_tokens > self._max_context:
            raise EpisodeError(f"A request is longer than the engine's {self._max_context} tokens")
        if not request.tokens or max(request.tokens) >= self._model.config.vocab_size:
            raise EpisodeError("A request is empty, or holds a token outside the model's vocabulary")
        job = Job(request, self._decode)
        self._arrived.append(job)
        self._replies[job] = asyncio.get_running_loop().create_future()
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        try:
            return await self._replies[job]
        finally:
            job.ended = True
            del self._replies[job]

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        return await self._in_turn(self._score, tokens)

    async def sync(self, update: Update) -> Synced:
        plan = plan_sync(Label.parse(self._label), update.label, update.last_flush)
        if plan == "keep":
            return Synced(self._label)
        staged = await anyio.to_thread.run_sync(self._stage, update.path)
        return await self._in_turn(self._swap, staged, str(update.label), plan == "load_and_flush")

    async def status(self) -> Status:
        return Status(
            id=self._id,
            label=self._label,
            dtype=self._dtype,
            max_context=self._max_context,
            progress=self._passes,
            open_requests=len(self._replies),
        )

    async def close(self) -> None:
        if self._runner:
            self._runner.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _in_turn(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(torch.no_grad()(function), *args))

    async def _run(self) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        while any(not reply.done() for reply in self._replies.values()):
            arrived, self._arrived = self._arrived, []
            try:
                finished = await self._in_turn(self._pass, arrived)
            except Exception as error:
                for reply in self._replies.values():
                    if not reply.done():
                        reply.set_exception(SaltstreamError(f"The embedded engine failed: {error!r}"))
                return
            for job, completion in finished:
                if job in self._replies and not self._replies[job].done():
                    self._replies[job].set_result(completion)

    def _pass(self, arrived: list[Job]) -> list[tuple[Job, Completion]]:
        work, sampling = self._scheduler.plan(arrived)
        if not work:
            return []
        try:
            hidden, rows = compute(self._model, self._store, work)
        except Exception:
            self._scheduler.flush()  # the cache lists slots that were never written
            raise
        self._passes += 1
        drawn = sample(self._model, hidden, rows, sampling) if sampling else []
        replies = [job.append(*draw, self._label) for job, draw in zip(sampling, drawn, strict=True)]
        return [(job, reply) for job, reply in zip(sampling, replies, strict=True) if reply]

    def _score(self, tokens: list[int]) -> tuple[list[float], str]:
        job = Job(Request(tokens=tokens[:-1], max_tokens=0))
        job.slots = array("q", range(len(job.tokens)))
        hidden, _ = compute(self._model, KVStore(len(job.slots)), [Work(job, len(job.slots))])
        logprobs = head_logits(self._model, hidden).log_softmax(-1)
        return logprobs[range(len(job.slots)), tokens[1:]].tolist(), self._label

    def _stage(self, location: str) -> _Staged:
        """Fetch, read and check a version while generation goes on."""
        path = self._mirror.fetch(location)
        config = check_folder(path)
        try:
            if not is_adapter(path):
                return _Staged(self._read(path), {})
            base = config["base_model_name_or_path"]
            model = self._model if base == self._base else self._read(base)
            return _Staged(model, read_adapter(path, config, model), base)
        except (OSError, ValueError, RuntimeError, KeyError, AttributeError) as error:
            raise WeightsUnreadable(f"The weights in {location} cannot be loaded: {error}") from None

    def _read(self, path: str) -> Any:
        check_servable(transformers.AutoConfig.from_pretrained(path))
        model = load_model(path, self._dtype, flat=True)
        if self._device.type == "cpu":
            speed_up_inference(model)
        return model

    def _swap(self, staged: _Staged, label: str, flush: bool) -> Synced:
        began = time.monotonic()
        self._label = ""
        for detach in self._detach:
            detach()
        if self._model is None or self._device.type == "cpu" or staged.adapter:
            self._model = staged.model.to(self._device)
        else:
            self._model.load_state_dict(staged.model.state_dict())  # in place: a GPU may not hold two
        self._base, self._detach = staged.base, attach(staged.adapter, self._device)
        if flush:
            self._scheduler.flush()
        self._label = label
        return Synced(label, time.monotonic() - began, flush)
