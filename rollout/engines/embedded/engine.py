"""An engine inside the worker, on a Hugging Face model, for machines without vLLM.

Forward passes, syncs and probes take turns on one thread, so a sync falls between two passes and
the scheduler needs no lock.
"""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import anyio
import torch

from buffer.errors import SaltstreamError
from rollout.engines.base import Completion, Images, Request, Status, Synced, Update
from rollout.engines.embedded.images import EncoderCache
from rollout.engines.embedded.kv_store import CPU_SLOTS, slots_that_fit, spare_gpu_bytes, workspace_bytes
from rollout.engines.embedded.lora import Attached, halves
from rollout.engines.embedded.model_runner import ModelRunner
from rollout.engines.embedded.scheduler import CPU_LIMITS, GPU_LIMITS, Job, Scheduler
from rollout.engines.embedded.staging import Staged, Stager, cannot_serve, read_weight, weight_named
from rollout.engines.sync import sync_weights
from rollout.errors import EpisodeError, WeightsUnreadable
from rollout.model.devices import GB, best_device, uses_fused_kernels
from rollout.model.models import AttentionSurvey
from rollout.model.packed_check import why_not_packed
from rollout.model.processor import Processor
from rollout.model.recurrent import recurrent_layers
from rollout.model.tower import Tower, check_tokens, shift_after
from rollout.model.weights.memory import write
from rollout.model.weights.mirror import Mirror
from rollout.settings import Dtype, Kernels

T = TypeVar("T")

GATHER_SECONDS = 0.003  # lets a group's requests arrive together at an idle engine
OUT_OF_MEMORY = (
    "The embedded engine ran out of GPU memory. Lower engine.cache_tokens, raise engine.memory_share, "
    "or give the engine a GPU of its own."
)


class EmbeddedEngine:
    """It has no model until its first sync. Stop strings need `decode`, and images a `processor`.

    On a GPU it keeps within `memory_share` of the memory, and without `cache_tokens` the cache takes what is left.
    """

    name = "embedded"

    def __init__(
        self,
        dtype: Dtype,
        max_context: int,
        cache_tokens: int | None,
        decode: Callable[[list[int]], str] | None = None,
        *,
        kernels: Kernels = "auto",
        memory_share: float | None = None,
        processor: Processor | None = None,
    ) -> None:
        self._processor = processor
        self._encoder: EncoderCache | None = None
        self._encoding = asyncio.Lock()
        self._dtype = dtype
        self._max_context = max_context
        self._cache_tokens = cache_tokens
        self._memory_share = memory_share
        self._device = best_device()
        self._fused = uses_fused_kernels(kernels, self._device)
        # A CPU computes faster with weights in oneDNN's own layout, which cannot be overwritten in place.
        self._stager = Stager(dtype, reorder=self._device.type == "cpu" and not self._fused)
        self._decode = decode
        self._id = secrets.token_hex(6)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._scheduler = Scheduler(0)
        self._runner: ModelRunner | None = None
        self._note = ""
        self._model: Any = None
        self._vocabulary = 0
        self._mirror = Mirror()
        self._serving = Staged()
        self._adapter = Attached({}, self._device)
        self._version = ""
        self._syncing, self._unpaused = asyncio.Lock(), asyncio.Event()
        self._asleep = False
        self._passes = 0
        self._arrived: list[Job] = []
        self._replies: dict[Job, asyncio.Future[Completion]] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        if len(request.tokens) + request.max_tokens > self._max_context:
            raise EpisodeError(f"A request is longer than the engine's {self._max_context} tokens")
        if not request.tokens or max(request.tokens) >= self._vocabulary:
            raise EpisodeError("A request is empty, or holds a token outside the model's vocabulary")
        job = Job(request, self._decode)
        if request.images:
            await self._encode(job, request.images)
        self._arrived.append(job)
        self._replies[job] = asyncio.get_running_loop().create_future()
        if self._loop_task is None or self._loop_task.done():
            self._loop_task = asyncio.create_task(self._run())
        try:
            return await self._replies[job]
        finally:
            job.ended = True
            del self._replies[job]

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        await self._until_unpaused()
        return await self._on_thread(self._score, tokens)

    async def sync(self, update: Update) -> Synced:
        async with self._syncing:
            if self._asleep:
                self._asleep = False
                await self._on_thread(self._wake)
                await self.resume()
            return await sync_weights(self, self._version, update)

    async def sleep(self) -> None:
        async with self._syncing:
            if self._unpaused.is_set():  # otherwise it sleeps already, or has no model
                with anyio.CancelScope(shield=True):  # or it could fall asleep, and never be woken
                    await self.pause()
                    await self._on_thread(self._sleep)
                    self._asleep = True

    async def stage(self, update: Update, *, whole: bool) -> Staged:
        """On a thread that then ends, and takes its OpenMP threads with it.

        While a process has more of those than cores, they sleep between operators instead of spinning, and
        must be woken for each of a decode step's small products.
        """
        thread = ThreadPoolExecutor(1, "staging")
        try:
            return await asyncio.wrap_future(thread.submit(self._stage, update, whole))
        finally:
            thread.shutdown(wait=False)

    async def pause(self) -> None:
        self._unpaused.clear()
        await self._on_thread(lambda: None)  # it waits in the queue for the forward pass under way

    async def load(self, staged: Staged) -> None:
        await self._on_thread(self._load, staged)

    async def read_back(self, staged: Staged) -> list[str]:
        return await self._on_thread(self._read_back, staged)

    async def flush(self) -> None:
        await self._on_thread(self._scheduler.flush)

    async def set_version(self, version: str) -> None:
        self._version = version

    async def resume(self) -> None:
        self._unpaused.set()

    async def status(self) -> Status:
        return Status(
            id=self._id,
            version=self._version,
            dtype=self._dtype,
            max_context=self._max_context,
            progress=self._passes + self._mirror.progress,
            cache_block=1,
            evicts=self._scheduler.evictions > 0,
            asleep=self._asleep,
            open_requests=len(self._replies),
            note=self._note,
            warning=self._runner.warning if self._runner else "",
        )

    async def close(self) -> None:
        if self._loop_task:
            self._loop_task.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _on_thread(self, function: Callable[..., T], *args: object) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(torch.no_grad()(function), *args))
        except torch.OutOfMemoryError:
            raise SaltstreamError(OUT_OF_MEMORY) from None

    async def _until_unpaused(self) -> None:
        while not self._unpaused.is_set():  # another sync may begin before this task wakes
            await self._unpaused.wait()

    async def _run(self) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        while any(not reply.done() for reply in self._replies.values()):
            await self._until_unpaused()
            arrived, self._arrived = self._arrived, []
            try:
                finished = await self._on_thread(self._forward_pass, arrived)
            except Exception as error:
                known = isinstance(error, SaltstreamError)
                message = str(error) if known else f"The embedded engine failed: {error!r}"
                for reply in self._replies.values():
                    if not reply.done():
                        reply.set_exception(SaltstreamError(message))
                return
            for job, completion in finished:
                if job in self._replies and not self._replies[job].done():
                    self._replies[job].set_result(completion)

    async def _encode(self, job: Job, images: Images) -> None:
        """Only one image waits for the thread at a time, so that passes, syncs and probes get their turns too."""
        if (encoder := self._encoder) is None:
            raise EpisodeError("The engine was started without images")
        async with self._encoding:
            for name, file in images.files.items():
                if (image := encoder.get(name)) is None:
                    await self._until_unpaused()
                    encoder.add(name, image := await self._on_thread(encoder.tower.encode, file))
                    self._passes += 1
                job.images[name] = image
        for span in job.spans:
            check_tokens(job.tokens, span, job.images[span.name])
        job.shift = shift_after(job.spans, job.images)

    @torch.inference_mode()
    def _forward_pass(self, arrived: list[Job]) -> list[tuple[Job, Completion]]:
        work, sampling = self._scheduler.schedule(arrived)
        if not work:
            return []
        assert self._runner is not None
        try:
            drawn = self._runner.step(work, sampling)
        except Exception:
            self._scheduler.flush()  # the cache lists slots that were never written
            raise
        self._passes += 1
        replies = [
            job.append(token, logprob, self._version, kept)
            for job, (token, logprob, kept) in zip(sampling, drawn, strict=True)
        ]
        return [(job, reply) for job, reply in zip(sampling, replies, strict=True) if reply]

    @torch.inference_mode()
    def _score(self, tokens: list[int]) -> tuple[list[float], str]:
        assert self._runner is not None
        return self._runner.score(tokens), self._version

    def _sleep(self) -> None:
        assert self._runner is not None
        self._scheduler.flush()
        self._runner.release()
        self._move_weights(torch.device("cpu"))
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _wake(self) -> None:
        assert self._runner is not None
        self._move_weights(self._device)
        self._runner.use(self._model)

    def _move_weights(self, device: torch.device) -> None:
        """A non-blocking copy to the host lands in pinned memory, which is several times as fast both ways."""
        adapter = [half for down, up, _ in self._adapter.layers.values() for half in (down, up)]
        tower = self._encoder.tower.model.parameters() if self._encoder else ()
        for tensor in (*self._model.parameters(), *self._model.buffers(), *adapter, *tower):
            tensor.data = tensor.data.to(device, non_blocking=True)

    def _stage(self, update: Update, whole: bool) -> Staged:
        version = self._mirror.fetch(update.path, "" if whole else self._serving.id)
        try:
            staged = self._stager.stage(version, self._serving, prove=update.prove)
            if self._processor and not self._encoder:
                path, dtype = staged.base or version.whole, getattr(torch, self._dtype)
                self._encoder = EncoderCache(Tower(path, self._processor, dtype, self._device))
            return staged
        except (OSError, ValueError, RuntimeError, KeyError, AttributeError) as error:
            raise WeightsUnreadable(f"The weights in {update.path} cannot be loaded: {error}") from None

    def _load(self, staged: Staged) -> None:
        if staged.model is None:
            write(staged.writes, partial(weight_named, self._model))
        elif self._model is None:
            self._replace(staged)
        elif staged.model is self._model:
            if not self._adapter.overwrite(staged.adapter):
                self._replace(staged)
        elif self._stager.reorder or staged.base or self._serving.base:
            self._replace(staged)
        else:
            self._overwrite(staged.model)
        self._serving = Staged(staged.id, self._model, staged.layout, base=staged.base)

    def _read_back(self, staged: Staged) -> list[str]:
        assert staged.proof is not None and self._runner is not None
        model = self._runner.model
        if staged.base is None:
            return staged.proof.run(partial(read_weight, model))
        in_use = halves(self._adapter.layers, model)
        return staged.proof.run(lambda check: check.read_from(in_use[check.name]))

    def _overwrite(self, source: Any) -> None:
        """Copy in place, since a GPU may not hold two models and CUDA graphs read the weights at fixed addresses."""
        weights = source.state_dict()
        for name, weight in self._model.named_parameters():  # tied weights appear once
            weight.copy_(weights[name])

    def _replace(self, staged: Staged) -> None:
        if self._memory_share and self._device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(self._memory_share)
        self._adapter.detach()
        self._model = staged.model.to(self._device)
        self._adapter = Attached(staged.adapter, self._device)
        self._runner = self._runner or self._first_runner()
        self._runner.use(self._model)

    def _first_runner(self) -> ModelRunner:
        """Size the cache and try the kernels, now that the model is on its device."""
        if recurrent_layers(self._model):
            raise cannot_serve("it has recurrent layers, such as linear attention")
        if reason := why_not_packed(self._model, getattr(torch, self._dtype), self._device):
            raise cannot_serve(reason)
        survey, on_gpu, config = (
            AttentionSurvey(),
            self._device.type == "cuda",
            self._model.config.get_text_config(),
        )
        self._vocabulary = config.vocab_size
        survey.run(self._model)
        slot_bytes = sum(2 * key[0].nbytes for _, _, key in survey.layers)
        if self._cache_tokens or not on_gpu:
            slots = max(self._cache_tokens or CPU_SLOTS, self._max_context)
        else:
            workspace = workspace_bytes(config.hidden_size, config.vocab_size)
            spare = spare_gpu_bytes(self._device, self._memory_share) - workspace
            slots = slots_that_fit(spare, slot_bytes, self._max_context)
        self._scheduler = Scheduler(slots, GPU_LIMITS if on_gpu else CPU_LIMITS)
        runner = ModelRunner(survey, slots, self._max_context, fused=self._fused)
        self._note = (
            f"The embedded engine runs on {self._device.type} in {self._dtype}, with "
            f"{'fused' if runner.fused else 'portable'} attention and a KV cache of {slots:,} tokens "
            f"({slots * slot_bytes / GB:.1f} GB)"
        )
        return runner
