"""A learner's weights and optimizer, to and from disk. All ranks load and save together."""

import copy
import json
import logging
import math
import random
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from rollout.modeling.models import load_model, why_unsupported
from rollout.settings import Dtype
from rollout.weights.files import INDEX
from trainer.distributed.ranks import Ranks
from trainer.distributed.tensor_files import placed_like, read_tensors, write_tensors
from trainer.learning.learner import Learner
from trainer.model import lora
from trainer.model.tokenizer import loading
from trainer.settings import Config, TrainerSettings

log = logging.getLogger(__name__)

MODEL = "model"  # in a checkpoint


def load_learner(config: Config, checkpoint: Path | None, ranks: Ranks) -> Learner:
    torch.manual_seed(config.run.seed)
    random.seed(config.run.seed)
    name, settings = config.model.name, config.trainer
    with loading(name):
        reason = why_unsupported(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        source = str(checkpoint / MODEL) if checkpoint and not settings.lora.rank else name
        model = load_model(source, None, packed=not reason)
        needs_reference = settings.kl_coef and not settings.lora.rank
        reference = load_model(name, None, packed=not reason) if needs_reference else None
    if reason and ranks.rank == 0:
        log.info(f"Training one sequence at a time, without sharing prefixes, because {reason}")
    if settings.lora.rank:
        lora.add_adapter(model, settings.lora, name)
    learner = Learner(model, settings, config.generator.temperature, reference, ranks)
    if checkpoint:
        _load_state(learner, checkpoint)
        learner.sharded_model.refresh()
    if ranks.rank == 0:
        log.info(_choices(learner, settings))
    return learner


def _choices(learner: Learner, settings: TrainerSettings) -> str:
    model = learner.sharded_model
    attention = "fused" if model.fused else "portable" if model.shares_prefixes else "the model's own"
    return (
        f"The trainer runs on {learner.ranks.device.type} in {settings.compute_dtype or 'float32'}, with {attention} "
        f"attention{', compiled layers' if model.compiled else ''}"
        f"{', recomputation' if model.recomputes else ''} and passes of {learner.micro_batch_tokens:,} tokens"
    )


def save_weights(learner: Learner, folder: Path, dtype: Dtype) -> dict[str, str]:
    """Write this rank's weight files, in Hugging Face's or PEFT's format. `write_configs` completes the folder."""
    write = partial(write_tensors, folder=folder, ranks=learner.ranks, dtype=getattr(torch, dtype))
    if lora.adapter_config(learner.model):
        adapter = {lora.saved_name(name): weight for name, weight in learner.weights.items()}
        return write(adapter, stem="adapter_model", most=math.inf)
    return write(learner.weights, stem="model", rename=partial(revert_weight_conversion, learner.model))


def write_configs(model: Any, folder: Path, dtype: Dtype, files: dict[str, str]) -> None:
    """Only rank 0 calls this. `files` names the file of every tensor."""
    if adapter := lora.adapter_config(model):
        adapter.save_pretrained(folder)
        return
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    if len(set(files.values())) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, sort_keys=True))


def save_optimizer(learner: Learner, folder: Path) -> None:
    """It saves the random state too. The learning rate needs no saving, since it follows from the step."""
    tensors = {"random/cpu": torch.get_rng_state()}
    if learner.ranks.device.type == "cuda":
        tensors["random/cuda"] = torch.cuda.get_rng_state(learner.ranks.device)
    for name, weight in learner.weights.items():
        for kind, state in learner.optimizer.state.get(weight, {}).items():
            tensors[f"{kind}/{name}"] = state
    write_tensors(tensors, folder, "optimizer", learner.ranks)
    if learner.ranks.rank == 0:
        (folder / "random.json").write_bytes(msgspec.json.encode(random.getstate()))


@torch.no_grad()
def _load_state(learner: Learner, folder: Path) -> None:
    adapter = {lora.saved_name(name): weight for name, weight in learner.weights.items()}
    for name, tensor in read_tensors(folder / MODEL, "adapter_model"):
        adapter[name].copy_(placed_like(tensor, adapter[name]))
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
