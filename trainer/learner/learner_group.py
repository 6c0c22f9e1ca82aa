"""A learner on every rank. Rank 0 alone talks to Redis and runs the loop, and sends commands to the others.

Commands travel on three channels, each served by its own thread, so that weights can be published and a checkpoint
written during the next backward pass. With a single rank, a command is simply executed.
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
from typing import Any, cast

import torch
from msgspec import Struct
from msgspec.structs import replace
from safetensors import SafetensorError
from torch import distributed as dist

from buffer.errors import SaltstreamError, is_disk_full
from buffer.messages import Group, Probe, array_decoder, encode_arrays
from buffer.text import printable
from rollout.cli import stop_signals
from rollout.model.weights.patches import patch_files
from rollout.settings import Dtype
from trainer.distributed.ranks import IDLE_TIMEOUT, Channel, RankLost, Ranks, noticing_lost_ranks
from trainer.distributed.tensor_files import shares_of
from trainer.learner import model_io
from trainer.learner.learner import MORE_MEMORY, ForwardStats, Learner, RankBatch
from trainer.run_folder.checkpoints import MODEL
from trainer.settings import Config


class _Load(Struct, tag=True):
    config: Config
    checkpoint: str  # empty for none
    memory_shares: dict[int, float]  # for each GPU that an engine uses too
    takes_turns: bool  # with those engines


class _Backward(Struct, tag=True):
    rank_batch: RankBatch


class _Update(Struct, tag=True):
    step: int


class _Probe(Struct, tag=True):
    tokens: list[int]


class _Save(Struct, tag=True):
    folder: str
    dtype: Dtype


class _Snapshot(Struct, tag=True):
    copy: bool


class _SaveSnapshot(Struct, tag=True):
    folder: str


class _Patch(Struct, tag=True):
    folder: str


class _Stop(Struct, tag=True):
    pass


_Command = _Load | _Backward | _Update | _Probe | _Save | _Snapshot | _SaveSnapshot | _Patch | _Stop


def _send(channel: Channel, message: object, to: int) -> None:
    channel.send(torch.frombuffer(bytearray(encode_arrays(message)), dtype=torch.uint8), to)


class LearnerGroup:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.interrupted = threading.Event()  # ends `backward` early
        self._learner: Learner
        self._snapshot: model_io.Snapshot
        self._takes_turns = False

    def load(
        self,
        config: Config,
        checkpoint: Path | None,
        memory_shares: dict[int, float] | None = None,
        takes_turns: bool = False,
    ) -> None:
        command = _Load(config, str(checkpoint or ""), memory_shares or {}, takes_turns)
        self._broadcast(self.ranks.compute, command, None)

    def pack_for_ranks(self, groups: list[Group]) -> list[RankBatch]:
        return self._learner.pack_for_ranks(groups)

    def backward(self, batches: list[RankBatch]) -> ForwardStats:
        all_stats = self._broadcast(self.ranks.compute, [_Backward(batch) for batch in batches], ForwardStats)
        if len(all_stats) == 1:  # keep its trees, since it may have repacked them after running out of memory
            return cast(ForwardStats, all_stats[0])
        kls = [stats.kl for stats in all_stats if stats.kl is not None]
        teacher_kls = [stats.teacher_kl for stats in all_stats if stats.teacher_kl is not None]
        return ForwardStats(
            [tree for batch in batches for tree in batch.trees],
            sum(stats.loss for stats in all_stats),
            sum(kls) if kls else None,
            [array for stats in all_stats for array in stats.log_ratios],
            [array for stats in all_stats for array in stats.clipped],
            sum(teacher_kls) if teacher_kls else None,
        )

    def update(self, step: int) -> float:
        return float(self._broadcast(self.ranks.compute, _Update(step), float | None)[0])

    def probe(self, tokens: list[int]) -> Probe:
        probe: Probe = self._broadcast(self.ranks.compute, _Probe(tokens), Probe)[0]
        return probe

    def save_weights(self, folder: Path, dtype: Dtype = "float32") -> None:
        self._save(self.ranks.files, _Save(str(folder), dtype), folder, dtype)

    def save_patch(self, folder: Path) -> bool:
        """Write what has changed in bfloat16 since the last call. False if this is the first, or too much has."""
        if all(self._broadcast(self.ranks.files, _Patch(str(folder)), bool)):
            return True
        for file in patch_files(folder):
            file.unlink()
        return False

    def snapshot(self, copy: bool) -> bool:
        """Note the weights and the optimizer for `save_snapshot`, and if asked try to copy them to the host.

        Returns whether every rank has a copy. If not, the next update must wait until the snapshot is saved.
        """
        return all(self._broadcast(self.ranks.checkpoints, _Snapshot(copy), bool))

    def save_snapshot(self, folder: Path) -> None:
        self._save(self.ranks.checkpoints, _SaveSnapshot(str(folder)), folder / MODEL, "float32")

    def dismiss(self) -> None:
        """Let the other ranks exit with code 0. If rank 0 exits without this, they fail too."""
        if self.ranks.size > 1:
            for channel in (self.ranks.checkpoints, self.ranks.files, self.ranks.compute):
                self._broadcast(channel, _Stop(), None)
            dist.destroy_process_group()

    def follow(self) -> None:
        """All that a rank other than 0 does."""
        for number in stop_signals():  # rank 0 needs all ranks for its last checkpoint
            signal.signal(number, signal.SIG_IGN)
        channels = (self.ranks.files, self.ranks.checkpoints)
        writers = [threading.Thread(target=self._serve, args=(channel,)) for channel in channels]
        for thread in writers:
            thread.start()
        self._serve(self.ranks.compute)
        for thread in writers:
            thread.join()
        dist.destroy_process_group()

    def _save(self, channel: Channel | None, command: _Command, weights: Path, dtype: Dtype) -> None:
        weights.mkdir(parents=True, exist_ok=True)
        written = self._broadcast(channel, command, dict[str, str])
        files = {name: file for part in written for name, file in part.items()}
        model_io.write_configs(self._learner, weights, dtype, files)

    def _serve(self, channel: Any) -> None:
        command, decode = None, array_decoder(_Command)
        with self._all_or_none():
            while not isinstance(command, _Stop):
                command = decode(channel.receive(0, IDLE_TIMEOUT).numpy().data)
                _send(channel, self._execute(command), 0)

    def _broadcast(
        self, channel: Channel | None, command: _Command | list[_Command], reply: Any
    ) -> list[Any]:
        """Run a command on every rank, or a list with one for each rank. Returns their replies."""
        commands = command if isinstance(command, list) else [command] * self.ranks.size
        if channel is None:
            return [self._execute(commands[0])]
        others, decode = range(1, self.ranks.size), array_decoder(reply)
        with self._all_or_none():
            for rank in others:
                _send(channel, commands[rank], rank)
            own = self._execute(commands[0])
            return [own, *(decode(channel.receive(rank).numpy().data) for rank in others)]

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """Exit at once if a command fails. The ranks are then out of step, so any further call could block."""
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
                with suppress(OSError):  # the terminal may have closed
                    print(
                        f"error: Rank {self.ranks.rank} stops: {reason}\n"
                        "The same command resumes from the last checkpoint.",
                        file=sys.stderr,
                        flush=True,
                    )
            os._exit(1)

    def _execute(self, command: _Command) -> object:
        try:
            with self._on_gpu(command) if self.ranks.device.type == "cuda" else nullcontext():
                return self._dispatch(command)
        except torch.OutOfMemoryError:  # `backward` handles this itself, by repeating the step
            raise SaltstreamError(
                f"The model and its optimizer do not fit in the GPU's memory. Free some, {MORE_MEMORY}"
            ) from None

    @contextmanager
    def _on_gpu(self, command: _Command) -> Iterator[None]:
        """A copy to the host waits for all that is queued on its stream, so files are written on another than training.

        Loading and updating finish on the GPU before they return, since that other stream reads what they write.
        """
        if self.ranks.size > 1:
            torch.cuda.set_device(self.ranks.device)  # CUDA's current device is set for each thread
        writes_files = isinstance(command, _Save | _Patch | _Snapshot | _SaveSnapshot)
        with torch.cuda.stream(self._files_stream) if writes_files else nullcontext():
            yield
        if isinstance(command, _Load | _Update):
            torch.cuda.synchronize()
        # A probe is the last thing that the trainer computes before the engines' turn.
        if isinstance(command, _Load) or (isinstance(command, _Probe) and self._takes_turns):
            torch.cuda.empty_cache()

    @cached_property
    def _files_stream(self) -> Any:
        return torch.cuda.Stream(priority=-1)  # its few small kernels go ahead of training's

    def _dispatch(self, command: _Command) -> object:
        match command:
            case _Load(config, checkpoint, memory_shares, takes_turns):
                if self.ranks.device.type == "cuda":
                    share = memory_shares.get(self.ranks.device.index or 0, 1.0)
                    torch.cuda.set_per_process_memory_fraction(share)
                    if takes_turns:  # or Adam's moments would pin the segments that activations have left
                        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
                path = Path(checkpoint) if checkpoint else None
                self._learner = model_io.load_learner(config, path, self.ranks)
                self._learner.interrupted, self._takes_turns = self.interrupted, takes_turns
            case _Backward(rank_batch):
                stats = self._learner.backward(rank_batch)
                return replace(stats, trees=[]) if self.ranks.rank else stats  # rank 0 has the others' trees
            case _Update(step):
                return self._learner.update(step)
            case _Probe(tokens):
                return self._learner.probe(tokens)
            case _Save(folder, dtype):
                weights, original = shares_of(self._learner.weights), self._learner.original
                return model_io.save_weights(weights, original, self.ranks, _shared(folder), dtype)
            case _Snapshot(copy):
                self._snapshot = model_io.Snapshot(self._learner)
                return copy and self._snapshot.copy_to_host()
            case _SaveSnapshot(folder):
                snapshot = self._snapshot
                del self._snapshot  # so that its memory is freed once it is written
                return snapshot.write(_shared(folder))
            case _Patch(folder):
                return self._learner.write_patch(Path(folder))
        return None


def _shared(folder: str) -> Path:
    if not os.path.isdir(folder):
        raise SaltstreamError("It cannot see the run folder, which all ranks must share.")
    return Path(folder)
