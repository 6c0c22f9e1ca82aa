"""A learner on every rank. Rank 0 alone talks to Redis and runs the loop, and the other ranks follow it.

Each public method of `LearnerGroup` calls the `Learner` method of the same name on every rank, and joins the results.
A call travels as the method's name and its arguments, which are decoded by the method's type annotations. With a
single rank, it is an ordinary call.

Calls travel in three lanes, each with its own channel and thread. So a version can be published, and a checkpoint
written, during the next backward pass.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_type_hints

import msgspec
import torch
from safetensors import SafetensorError
from torch import distributed as dist

from buffer.errors import SaltstreamError, is_disk_full
from buffer.messages import Probe, array_decoder, encode_arrays
from buffer.text import printable
from rollout.cli import stop_signals
from rollout.model.weights.patches import patch_files
from rollout.settings import Dtype
from trainer.distributed.ranks import IDLE_TIMEOUT, Channel, RankLost, Ranks, noticing_lost_ranks
from trainer.learner.learner import MORE_MEMORY, ForwardStats, Learner
from trainer.learner.loading import load_learner
from trainer.model_files.writing import write_configs
from trainer.prefix_tree.packing import PassLimits, RankBatch
from trainer.run_folder.checkpoints import MODEL
from trainer.settings import Config

Lane = Literal["compute", "files", "checkpoints"]
"""The name of a channel in `Ranks`."""


class LearnerGroup:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # Setting this event ends `backward` early.
        self.interrupted = threading.Event()
        self._learner: Learner
        self._takes_turns = False

    @property
    def limits(self) -> PassLimits:
        """How to pack the next batch. The budget falls if memory runs out."""
        return self._learner.limits

    def load(
        self,
        config: Config,
        checkpoint: Path | None,
        memory_shares: dict[int, float] | None = None,
        takes_turns: bool = False,
    ) -> None:
        """`memory_shares` has the trainer's share of each GPU that an engine also uses.

        With `takes_turns`, those engines sleep while the trainer computes, and get the memory back afterwards.
        """
        self._call("compute", "_load", config, str(checkpoint or ""), memory_shares or {}, takes_turns)

    def backward(self, batches: list[RankBatch], stoppable: bool = True) -> ForwardStats:
        """`batches` has a share for each of `limits.ranks`."""
        return self._deal("backward", batches, stoppable)

    def measure(self, batches: list[RankBatch]) -> ForwardStats:
        return self._deal("measure", batches)

    def update(self, step: int) -> float:
        return float(self._call("compute", "update", step)[0])

    def probe(self, tokens: list[int]) -> Probe:
        probe: Probe = self._call("compute", "probe", tokens)[0]
        return probe

    def save_patch(self, folder: Path) -> bool:
        """Write what the last update changed. Returns False, and leaves no file, if any rank cannot."""
        if all(self._call("files", "save_patch", str(folder))):
            return True
        for file in patch_files(folder):
            file.unlink()
        return False

    def save_weights(self, folder: Path, dtype: Dtype = "float32") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._write_configs(folder, dtype, self._call("files", "save_weights", str(folder), dtype))

    def snapshot(self, copy: bool) -> bool:
        """Note the weights and the optimizer for `save_snapshot`. With `copy`, try to copy them to the host.

        Returns whether every rank has a copy. If not, the next update must wait until the snapshot is saved.
        """
        return all(self._call("checkpoints", "snapshot", copy))

    def save_snapshot(self, folder: Path) -> None:
        (folder / MODEL).mkdir(parents=True, exist_ok=True)
        self._write_configs(
            folder / MODEL, "float32", self._call("checkpoints", "save_snapshot", str(folder))
        )

    def dismiss(self) -> None:
        """Let the other ranks exit with code 0. If rank 0 exits without calling this, they fail too."""
        if self.ranks.size > 1:
            self._call("checkpoints", "_stop")
            self._call("files", "_stop")
            self._call("compute", "_stop")
            dist.destroy_process_group()

    def follow(self) -> None:
        """Answer rank 0's calls until it dismisses us. This is all that the other ranks do."""
        # Signals are left to rank 0, which needs all ranks for its last checkpoint.
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)
        writers = [threading.Thread(target=self._serve, args=(lane,)) for lane in ("files", "checkpoints")]
        for thread in writers:
            thread.start()
        self._serve("compute")
        for thread in writers:
            thread.join()
        dist.destroy_process_group()

    def _load(
        self, config: Config, checkpoint: str, memory_shares: dict[int, float], takes_turns: bool
    ) -> None:
        if self.ranks.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(memory_shares.get(self.ranks.device.index or 0, 1.0))
            # Otherwise Adam's moments could lie in the activations' segments, which could then not be given back.
            if takes_turns:
                torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        self._learner = load_learner(config, Path(checkpoint) if checkpoint else None, self.ranks)
        self._learner.interrupted, self._takes_turns = self.interrupted, takes_turns

    def _stop(self) -> None:
        """`_serve` ends once it has answered this call."""

    def _write_configs(self, folder: Path, dtype: Dtype, written: list[dict[str, str]]) -> None:
        files = {name: file for of_one_rank in written for name, file in of_one_rank.items()}
        write_configs(self._learner.model, self._learner.original, folder, dtype, files)

    def _deal(self, name: str, batches: list[RankBatch], *arguments: object) -> ForwardStats:
        """With `trainer.context_parallel`, neighbouring ranks get the same share, and have the same figures for it."""
        sharers = self.ranks.size // len(batches)
        each = [(batch, *arguments) for batch in batches for _ in range(sharers)]
        figures = self._call_each("compute", name, each)[::sharers]
        # Rank 0 reports its own trees, since it may have packed them again after running out of memory.
        for stats, batch in zip(figures[1:], batches[1:], strict=True):
            stats.trees = batch.trees
        return ForwardStats.joined(figures)

    def _method(self, name: str) -> Any:
        return getattr(self if name in ("_load", "_stop") else self._learner, name)

    def _call(self, lane: Lane, name: str, *arguments: object) -> list[Any]:
        """Call a method on every rank with the same arguments. Returns each rank's result."""
        return self._call_each(lane, name, [arguments] * self.ranks.size)

    def _call_each(self, lane: Lane, name: str, arguments: list[tuple[object, ...]]) -> list[Any]:
        """Call a method on every rank, with `arguments[rank]`. Returns each rank's result."""
        if self.ranks.size == 1:
            return [self._execute(lane, name, arguments[0])]
        channel, others = getattr(self.ranks, lane), range(1, self.ranks.size)
        decode = array_decoder(get_type_hints(self._method(name))["return"])
        with self._exiting_on_failure():
            for rank in others:
                _send(channel, (name, arguments[rank]), rank)
            own = self._execute(lane, name, arguments[0])
            return [own, *(decode(channel.receive(rank).numpy().data) for rank in others)]

    def _serve(self, lane: Lane) -> None:
        channel, name = getattr(self.ranks, lane), ""
        with self._exiting_on_failure():
            while name != "_stop":
                message = channel.receive(0, IDLE_TIMEOUT).numpy().data
                name, encoded = msgspec.msgpack.decode(message, type=tuple[str, msgspec.Raw])
                *types, _result = get_type_hints(self._method(name)).values()
                arguments = array_decoder(tuple[*types])(memoryview(encoded))  # type: ignore[valid-type]
                _send(channel, self._execute(lane, name, arguments), 0)

    def _execute(self, lane: Lane, name: str, arguments: tuple[object, ...]) -> object:
        try:
            with self._on_gpu(lane, name) if self.ranks.device.type == "cuda" else nullcontext():
                return self._method(name)(*arguments)
        except torch.OutOfMemoryError:
            # `backward` never raises this, because it repeats the step with less memory.
            raise SaltstreamError(
                f"The model and its optimizer do not fit in the GPU's memory. Free some, {MORE_MEMORY}"
            ) from None

    @contextmanager
    def _on_gpu(self, lane: Lane, name: str) -> Iterator[None]:
        # CUDA keeps a current device for each thread.
        if self.ranks.size > 1:
            torch.cuda.set_device(self.ranks.device)
        # A copy to the host waits for all that is queued on its stream, so files are written on a stream of their own.
        with nullcontext() if lane == "compute" else torch.cuda.stream(self._files_stream):
            yield
        # That stream reads the weights, so whatever changes them must have finished before it returns.
        if name in ("_load", "update"):
            torch.cuda.current_stream().synchronize()
        # A probe is the last thing that the trainer computes before the engines' turn.
        if name == "_load" or (name == "probe" and self._takes_turns):
            torch.cuda.empty_cache()

    @cached_property
    def _files_stream(self) -> Any:
        """This stream has priority, so that its few small kernels go ahead of training's."""
        return torch.cuda.Stream(priority=-1)

    @contextmanager
    def _exiting_on_failure(self) -> Iterator[None]:
        """Exit at once if a call fails. The ranks are then out of step, so any further call could block for ever."""
        try:
            with noticing_lost_ranks():
                yield
        except Exception as error:
            if not isinstance(error, SaltstreamError | OSError | SafetensorError):
                traceback.print_exc()
            if self.ranks.rank == 0 or not isinstance(error, RankLost):
                reason = (
                    "The disk is full. Free some space." if is_disk_full(error) else printable(str(error))
                )
                # The terminal may have closed.
                with suppress(OSError):
                    print(
                        f"error: Rank {self.ranks.rank} stops: {reason}\n"
                        "The same command resumes from the last checkpoint.",
                        file=sys.stderr,
                        flush=True,
                    )
            os._exit(1)


def _send(channel: Channel, message: object, to: int) -> None:
    channel.send(torch.frombuffer(bytearray(encode_arrays(message)), dtype=torch.uint8), to)
