"""Writes a model's weights in the layout of its original, or a LoRA adapter in PEFT's layout."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollout.model.weights.files import INDEX
from rollout.settings import Dtype
from trainer.distributed.ranks import Ranks
from trainer.distributed.tensor_files import Share, Tensors, shares_of, write_tensors
from trainer.model_files import lora
from trainer.model_files.original import Original


def weights_to_save(model: Any) -> Tensors:
    """The adapter's weights if the model has one, or else all weights and stored buffers. A tied weight appears once.

    Call this once and keep the result, because FSDP puts other tensors in the weights' place during a pass.
    """
    if lora.adapter_config(model):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    stored = model.state_dict().keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in tensors if name in stored}


def write_weights(
    weights: dict[str, Share], original: Original | None, ranks: Ranks, folder: Path, dtype: Dtype
) -> dict[str, str]:
    """Every rank calls this, and gets back the file of each tensor that it wrote. An adapter has no `original`."""
    write = partial(write_tensors, folder=folder, ranks=ranks, dtype=getattr(torch, dtype))
    if original is None:
        adapter = {lora.saved_name(name): weight for name, weight in weights.items()}
        return write(adapter, stem="adapter_model", most=math.inf)
    tensors = weights | shares_of(original.untrained)
    return write(tensors, stem="model", rename=original.rename, together=original.stored_in)


def write_configs(
    model: Any, original: Original | None, folder: Path, dtype: Dtype, files: dict[str, str]
) -> None:
    """Rank 0 calls this after `write_weights`, to complete the folder. `files` joins the results of all ranks."""
    if original is None:
        lora.adapter_config(model).save_pretrained(folder)
        return
    original.write_configs(folder, dtype)
    if len(set(files.values())) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, sort_keys=True))
