"""A learner on every rank. Rank 0 alone deals with Redis and the run, and tells the others what to do.

Orders travel on two lanes, each served by one thread, so that weights are written during the next
backward pass here too. With a single rank an order is simply carried out.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from msgspec import Struct
from msgspec.structs import replace
from safetensors import SafetensorError
from torch import distributed as dist

from buffer.console import printable
from buffer.errors import SaltstreamError
from buffer.messages import Group, Probe, array_decoder, encode_arrays
from rollout.settings import Dtype
from trainer import model_io
from trainer.config import from_json, to_json
from trainer.learner import MORE_MEMORY, Learner, Packed, Pass
from trainer.ranks import IDLE_TIMEOUT, Lane, RankLost, Ranks, noticing_lost_ranks
from trainer.settings import Config


class _Load(Struct, tag=True):
    config: str
    checkpoint: str  # empty for none
    memory_shares: dict[int, float]  # for each GPU that an engine uses too


class _Backward(Struct, tag=True):
    packed: Packed


class _Update(Struct, tag=True):
    step: int


class _Probe(Struct, tag=True):
    tokens: list[int]


class _Save(Struct, tag=True):
    weights: str
    dtype: Dtype
    optimizer: str  # empty to leave it out


class _Stop(Struct, tag=True):
    pass


_Order = _Load | _Backward | _Update | _Probe | _Save | _Stop


def _send(lane: Lane, message: object, to: int) -> None:
    lane.send(torch.frombuffer(bytearray(encode_arrays(message)), dtype=torch.uint8), to)


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.interrupted = threading.Event()  # ends `backward` early
        self._learner: Learner

    def load(
        self, config: Config, checkpoint: Path | None, memory_shares: dict[int, float] | None = None
    ) -> None:
        self._lead(
            self.ranks.compute, _Load(to_json(config), str(checkpoint or ""), memory_shares or {}), None
        )

    def pack(self, groups: list[Group]) -> list[Packed]:
        return self._learner.deal(groups)

    def backward(self, shares: list[Packed]) -> Pass:
        passes = self._lead(self.ranks.compute, [_Backward(share) for share in shares], Pass)
        if len(passes) == 1:  # which may have cut its trees anew
            return cast(Pass, passes[0])
        kls = [seen.kl for seen in passes if seen.kl is not None]
        return Pass(
            [tree for share in shares for tree in share.trees],
            sum(seen.loss for seen in passes),
            sum(kls) if kls else None,
            [array for seen in passes for array in seen.log_ratios],
            [array for seen in passes for array in seen.clipped],
        )

    def update(self, step: int) -> float:
        return float(self._lead(self.ranks.compute, _Update(step), float | None)[0])

    def probe(self, tokens: list[int]) -> Probe:
        probe: Probe = self._lead(self.ranks.compute, _Probe(tokens), Probe)[0]
        return probe

    def save_weights(self, folder: Path, dtype: Dtype = "float32", optimizer: Path | None = None) -> None:
        folder.mkdir(parents=True)
        order = _Save(str(folder), dtype, str(optimizer or ""))
        written = self._lead(self.ranks.files, order, dict[str, str])
        files = {name: file for part in written for name, file in part.items()}
        model_io.describe(self._learner.model, folder, dtype, files)

    def save_state(self, folder: Path) -> None:
        self.save_weights(folder / model_io.MODEL, optimizer=folder)

    def dismiss(self) -> None:
        """Let the other ranks exit with code 0. If rank 0 exits without this, they fail too."""
        if self.ranks.size > 1:
            for lane in (self.ranks.files, self.ranks.compute):
                self._lead(lane, _Stop(), None)
            dist.destroy_process_group()

    def follow(self) -> None:
        """All that a rank other than 0 does."""
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 needs everyone for its last checkpoint
            signal.signal(number, signal.SIG_IGN)
        files = threading.Thread(target=self._serve, args=(self.ranks.files,))
        files.start()
        self._serve(self.ranks.compute)
        files.join()
        dist.destroy_process_group()

    def _serve(self, lane: Any) -> None:
        order, decode = None, array_decoder(_Order)
        with self._all_or_none():
            while not isinstance(order, _Stop):
                order = decode(lane.receive(0, IDLE_TIMEOUT).numpy().data)
                _send(lane, self._carry_out(order), 0)

    def _lead(self, lane: Lane | None, order: _Order | list[_Order], reply: Any) -> list[Any]:
        """Give every rank the order, or each its own. Returns their replies."""
        orders = order if isinstance(order, list) else [order] * self.ranks.size
        if lane is None:
            return [self._carry_out(orders[0])]
        others, decode = range(1, self.ranks.size), array_decoder(reply)
        with self._all_or_none():
            for rank in others:
                _send(lane, orders[rank], rank)
            return [self._carry_out(orders[0]), *(decode(lane.receive(rank).numpy().data) for rank in others)]

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """After a failed order the ranks are out of step, and anything more that this one tried could block."""
        try:
            with noticing_lost_ranks():
                yield
        except Exception as error:
            if not isinstance(error, SaltstreamError | OSError | SafetensorError):
                traceback.print_exc()
            if self.ranks.rank == 0 or not isinstance(error, RankLost):
                print(
                    f"error: Rank {self.ranks.rank} stops: {printable(str(error))}\n"
                    "The same command resumes from the last checkpoint.",
                    file=sys.stderr,
                    flush=True,
                )
            os._exit(1)

    def _carry_out(self, order: _Order) -> object:
        try:
            return self._dispatch(order)
        except torch.OutOfMemoryError:  # `backward` deals with its own
            raise SaltstreamError(
                f"The model and its optimizer do not fit in the GPU's memory. Free some, {MORE_MEMORY}"
            ) from None

    def _dispatch(self, order: _Order) -> object:
        if self.ranks.size > 1 and self.ranks.device.type == "cuda":
            torch.cuda.set_device(self.ranks.device)  # it is kept for each thread
        match order:
            case _Load(config, checkpoint, memory_shares):
                if self.ranks.device.type == "cuda":
                    share = memory_shares.get(self.ranks.device.index or 0, 1.0)
                    torch.cuda.set_per_process_memory_fraction(share)
                path = Path(checkpoint) if checkpoint else None
                self._learner = model_io.load_learner(from_json(config), path, self.ranks)
                self._learner.interrupted = self.interrupted
            case _Backward(packed):
                seen = self._learner.backward(packed)
                return replace(seen, trees=[]) if self.ranks.rank else seen  # rank 0 has the others' trees
            case _Update(step):
                return self._learner.update(step)
            case _Probe(tokens):
                return self._learner.probe(tokens)
            case _Save(weights, dtype, optimizer):
                if not os.path.isdir(weights):
                    raise SaltstreamError("It cannot see the run folder, which all ranks must share.")
                if optimizer:
                    model_io.save_optimizer(self._learner, Path(optimizer))
                return model_io.save_weights(self._learner, Path(weights), dtype)
        return None
