"""Builds one rank's learner, from the run's initial model or from a checkpoint."""

import logging
import random
from pathlib import Path

import torch

from rollout.model.models import load_model
from rollout.model.tower import Tower
from trainer.algorithms.steps import load_terms
from trainer.distributed.ranks import Ranks
from trainer.learner.learner import Learner
from trainer.learner.snapshot import restore_optimizer
from trainer.model_files.lora import with_adapter
from trainer.model_files.original import Original, refuse_quantised
from trainer.model_files.processor import load_chat
from trainer.model_files.tokenizer import loading
from trainer.prefix_tree.recompute import recomputation
from trainer.publish.changes import Changes, publishes_patches
from trainer.run_folder.checkpoints import MODEL
from trainer.settings import Config, TrainerSettings

log = logging.getLogger(__name__)


def load_learner(config: Config, checkpoint: Path | None, ranks: Ranks) -> Learner:
    torch.manual_seed(config.run.seed)
    random.seed(config.run.seed)
    name, settings, trained = config.model.name, config.trainer, checkpoint and checkpoint / MODEL
    if settings.lora.rank:
        with loading(name):
            model, original = load_model(name, None, packed=True), None
        with_adapter(model, config, trained)
    else:
        refuse_quantised(name)
        with loading(name):
            model = load_model(str(trained or name), None, packed=True)
            original = Original(name, model)

    learner = Learner(
        model, settings, config.generator.temperature, load_terms(config, ranks), ranks, original
    )
    if config.generator.image_kwargs is not None and (processor := load_chat(config)[2].processor):
        learner.use_tower(
            Tower(name, processor, getattr(torch, settings.compute_dtype or "float32"), ranks.device)
        )
    if checkpoint:
        restore_optimizer(checkpoint, learner.weights, learner.optimizer, ranks)
    if original and publishes_patches(config):
        rounded = learner.sharded_model.rounded_weights()
        learner.changes = Changes(original.rename, learner.weights, ranks, rounded)
    if ranks.rank == 0:
        log.info(_choices(learner, settings))
    return learner


def _choices(learner: Learner, settings: TrainerSettings) -> str:
    model = learner.sharded_model
    attention = "fused" if model.fused else "portable" if model.shares_prefixes else "the model's own"
    recomputes = f", {recomputation(model.recomputes)}" if model.recomputes else ""
    sharers = f", each shared by {settings.context_parallel} ranks" if settings.context_parallel > 1 else ""
    return (
        f"The trainer runs on {learner.ranks.device.type} in {settings.compute_dtype or 'float32'}, with {attention} "
        f"attention{', compiled layers' if model.compiled else ''}"
        f"{recomputes} and passes of {learner.micro_batch_tokens:,} tokens{sharers}"
    )
