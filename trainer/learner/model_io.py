"""A learner's weights and optimizer, to and from disk. All ranks load and save together."""

import json
import logging
import math
import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch

from buffer.errors import ConfigError
from rollout.model.models import load_model
from rollout.model.weights.files import INDEX
from rollout.settings import Dtype
from trainer.distributed.ranks import Ranks
from trainer.distributed.tensor_files import Share, placed_like, read_tensors, shares_of, write_tensors
from trainer.learner.host_memory import free_memory
from trainer.learner.learner import Learner, weights_to_save
from trainer.model import lora
from trainer.model.original import Original, refuse_quantised
from trainer.model.tokenizer import loading
from trainer.prefix_tree.recompute import recomputation
from trainer.run_folder.checkpoints import MODEL
from trainer.settings import Config, TrainerSettings

log = logging.getLogger(__name__)

MOST_OF_FREE_MEMORY = 0.75  # that the copy for a checkpoint may take, on the host


class Loaded(Protocol):
    """The parts of a `Learner` that `write_configs` takes."""

    model: Any
    original: Original | None


def load_learner(config: Config, checkpoint: Path | None, ranks: Ranks) -> Learner:
    torch.manual_seed(config.run.seed)
    random.seed(config.run.seed)
    name, settings = config.model.name, config.trainer
    if not settings.lora.rank:
        refuse_quantised(name)
    with loading(name):
        source = str(checkpoint / MODEL) if checkpoint and not settings.lora.rank else name
        model = load_model(source, None, packed=True)
        reference = load_model(name, None, packed=True) if settings.loads_reference else None
        original = None if settings.lora.rank else Original(name, model)
    if settings.lora.rank:
        with_adapter(model, config, checkpoint and checkpoint / MODEL)
        reference = reference and with_adapter(reference, config)
    teacher, weight = None, config.teacher.weight if config.teacher.is_set else None
    if config.teacher.name:
        with loading(config.teacher.name, "teacher.name"):
            teacher = load_model(config.teacher.name, None, packed=True)
    learner = Learner(model, settings, config.generator.temperature, reference, ranks, teacher, weight)
    learner.original = original
    if checkpoint:
        _load_state(learner, checkpoint)
        learner.sharded_model.refresh()
    if ranks.rank == 0:
        log.info(_choices(learner, settings))
    return learner


def _choices(learner: Learner, settings: TrainerSettings) -> str:
    model = learner.sharded_model
    attention = "fused" if model.fused else "portable" if model.shares_prefixes else "the model's own"
    recomputes = f", {recomputation(model.recomputes)}" if model.recomputes else ""
    return (
        f"The trainer runs on {learner.ranks.device.type} in {settings.compute_dtype or 'float32'}, with {attention} "
        f"attention{', compiled layers' if model.compiled else ''}"
        f"{recomputes} and passes of {learner.micro_batch_tokens:,} tokens"
    )


def save_weights(
    weights: dict[str, Share], original: Original | None, ranks: Ranks, folder: Path, dtype: Dtype
) -> dict[str, str]:
    """Write this rank's weight files, in the original's or PEFT's layout. `write_configs` completes the folder."""
    write = partial(write_tensors, folder=folder, ranks=ranks, dtype=getattr(torch, dtype))
    if original is None:
        adapter = {lora.saved_name(name): weight for name, weight in weights.items()}
        return write(adapter, stem="adapter_model", most=math.inf)
    tensors = weights | shares_of(original.untrained)
    return write(tensors, stem="model", rename=original.rename, together=original.stored_in)


def write_configs(learner: Loaded, folder: Path, dtype: Dtype, files: dict[str, str]) -> None:
    """Only rank 0 calls this. `files` names the file of every tensor."""
    if learner.original is None:
        lora.adapter_config(learner.model).save_pretrained(folder)
        return
    learner.original.write_configs(folder, dtype)
    if len(set(files.values())) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, sort_keys=True))


class Snapshot:
    """One rank's part of a checkpoint. The learning rate needs no saving, since it follows from the step."""

    def __init__(self, learner: Learner) -> None:
        """It refers to the live tensors until `copy_to_host` succeeds."""
        self._original = learner.original
        # Its files may be written while weights are being published, so they are gathered on another channel.
        self._ranks = replace(learner.ranks, files=learner.ranks.checkpoints)
        self._random = random.getstate()
        optimizer = {"random/cpu": torch.get_rng_state()}
        if learner.ranks.device.type == "cuda":
            optimizer["random/cuda"] = torch.cuda.get_rng_state(learner.ranks.device)
        for name, weight in learner.weights.items():
            for kind, state in learner.optimizer.state.get(weight, {}).items():
                optimizer[f"{kind}/{name}"] = state
        self._weights, self._optimizer = shares_of(learner.weights), shares_of(optimizer)

    def copy_to_host(self) -> bool:
        """After this, training may go on. False, with nothing copied, if the host is too short of memory."""
        size = sum(share.values.nbytes for share in (*self._weights.values(), *self._optimizer.values()))
        if size * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > MOST_OF_FREE_MEMORY * free_memory():
            return False
        self._weights, self._optimizer = (
            {name: share.copied_to_host() for name, share in shares.items()}
            for shares in (self._weights, self._optimizer)
        )
        return True

    def write(self, folder: Path) -> dict[str, str]:
        """Returns what `save_weights` does."""
        write_tensors(self._optimizer, folder, "optimizer", self._ranks)
        if self._ranks.rank == 0:
            (folder / "random.json").write_bytes(msgspec.json.encode(self._random))
        return save_weights(self._weights, self._original, self._ranks, folder / MODEL, "float32")


def with_adapter(model: Any, config: Config, folder: Path | None = None) -> Any:
    """Add the run's adapter, with the weights in `folder`, or else those that the run starts from."""
    name, settings = config.model.name, config.trainer.lora
    lora.add_adapter(model, settings, name)  # a new one changes nothing
    if source := folder or settings.start_from:
        with loading(str(source), "the adapter"):
            _load_adapter(model, name, Path(source))
    return model


@torch.no_grad()
def _load_adapter(model: Any, base: str, folder: Path) -> None:
    adapter = {lora.saved_name(name): weight for name, weight in weights_to_save(model).items()}
    saved = dict(read_tensors(folder, "adapter_model"))
    if prefixes := lora.layer_prefixes(base):
        ours, originals = map(lora.saved_name, prefixes)
        saved = {name.replace(originals, ours, 1): tensor for name, tensor in saved.items()}
    if odd := adapter.keys() ^ saved.keys() or {n for n in saved if saved[n].shape != adapter[n].shape}:
        raise ConfigError(
            f"The adapter in {folder} is incomplete or not plain LoRA: {min(odd)} does not fit. Merge it into its "
            "model with PEFT, and give that."
        )
    for name, tensor in saved.items():
        adapter[name].copy_(tensor)


@torch.no_grad()
def _load_state(learner: Learner, folder: Path) -> None:
    for key, tensor in read_tensors(folder, "optimizer"):
        kind, _, name = key.partition("/")
        if kind != "random":
            weight = learner.weights[name]
            learner.optimizer.state[weight][kind] = placed_like(tensor, weight)
        elif name == "cpu":
            torch.set_rng_state(tensor.clone())
        elif learner.ranks.device.type == "cuda":
            torch.cuda.set_rng_state(tensor.clone(), learner.ranks.device)
    saved = (folder / "random.json").read_bytes()
    random.setstate(msgspec.json.decode(saved, type=tuple[int, tuple[int, ...], Any]))
