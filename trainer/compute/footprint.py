"""How much memory a model takes to train and to serve, worked out from its shape alone."""

from dataclasses import dataclass
from typing import Any

import torch

from rollout.engines.embedded.kv_store import workspace_bytes
from rollout.model.models import model_without_weights
from trainer.compute.sharded_model import blocks_of
from trainer.model_files.lora import add_adapter
from trainer.prefix_tree.fused_attention import STORED_KEYS
from trainer.prefix_tree.head import FEW_LOGITS, MANY_LOGITS
from trainer.settings import Config, LoraSettings

LOGIT_BYTES = 14  # for each logit of a chunk: itself, its log-softmax and their gradients
OPTIMIZER_BYTES = 16  # for each trained weight: its master, its gradient and Adam's two moments


def empty_model(model_config: Any, lora: LoraSettings) -> Any:
    """The model and its adapter, with shapes and no weights."""
    model = model_without_weights(model_config)
    if lora.rank:
        with torch.device("meta"):
            add_adapter(model, lora, "")
    return model


@dataclass(frozen=True)
class Footprint:
    """All in bytes. Those of the trainer are for one rank."""

    trainer: int  # weights, gradients and optimizer
    gradients: int  # the part of that which is freed between steps
    layers: int
    layer_token: int  # what one layer stores of one token, for the backward pass
    input_token: int  # what it stores instead if it is recomputed, which is only its input
    engine_weights: int
    engine_workspace: int
    largest_layer: int  # vLLM needs this much free memory to reload
    kv_token: int

    def token(self, recomputed_layers: int) -> int:
        """The activations of one token of a pass. The layer that the backward pass is in counts twice."""
        stored_layers = max(self.layers - recomputed_layers, 1)
        return (stored_layers + 1) * self.layer_token + recomputed_layers * self.input_token

    def head(self, recomputed_layers: int) -> int:
        """One chunk of logits."""
        return (FEW_LOGITS if recomputed_layers else MANY_LOGITS) * LOGIT_BYTES


def footprint(model: Any, config: Config, ranks: int, teacher: Any = None, tower: int = 0) -> Footprint:
    """`config` has its dtypes resolved. The activations are those of uncompiled layers, so they err high.

    `tower` is the number of weights in the vision tower, which every rank and engine holds whole.
    """
    settings, shape = config.trainer, model.config.get_text_config()
    computed, served = (getattr(torch, str(d)).itemsize for d in (settings.compute_dtype, config.model.dtype))
    weights = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    embeddings = shape.vocab_size * shape.hidden_size
    largest = max(embeddings, *(sum(w.numel() for w in block.parameters()) for block in blocks_of(model)), 0)

    held = trained * OPTIMIZER_BYTES + (weights - trained) * computed
    if settings.loads_reference:
        held += weights * computed
    if teacher:
        held += sum(weight.numel() for weight in teacher.parameters()) * computed
    # Patches are found against the last version. The working copy is that, and without one another copy is kept.
    if served < 4 and not settings.lora.rank and (ranks > 1 or computed == 4):
        held += trained * served
    if ranks > 1:  # the root and two blocks are gathered at a time, each with its gradient
        held = held // ranks + 4 * largest * (computed + 4)
    elif computed < 4:  # the working copy, and the largest gradient on its way to the masters
        held += (trained + 2 * min(trained, largest)) * computed

    hidden, layers = shape.hidden_size, shape.num_hidden_layers
    heads = _size(shape, "num_attention_heads", 1)
    size = _size(shape, "head_dim", hidden // heads)
    queries, keys = heads * size, _size(shape, "num_key_value_heads", heads) * size
    inner = _size(shape, "intermediate_size", 4 * hidden)
    if experts := _size(shape, "num_experts_per_tok", 0):
        inner = experts * (_size(shape, "moe_intermediate_size", inner) + hidden)
    # Norms keep float32 copies, and branches repeat their prefix's keys and values.
    norms, gathered = (2 * hidden + queries + keys) * (4 + 2 * computed), 2 * STORED_KEYS * keys
    layer_token = norms + (queries + gathered + 4 * inner) * computed
    if (sharers := settings.context_parallel) > 1:
        # Heads may not divide evenly. The rank with the most is counted, with any key heads that it gets twice.
        own = -(-heads // sharers) * size
        is_even = keys // size % sharers == 0 or (heads % sharers == 0 and sharers % (keys // size) == 0)
        own_keys = max(keys // sharers, size) if is_even else own
        in_attention = 2 * (own + own_keys + STORED_KEYS * own_keys)
        layer_token = (norms + (queries + 4 * inner) * computed) // sharers + in_attention * computed
    return Footprint(
        trainer=held + tower * computed,
        gradients=4 * trained // ranks,
        layers=layers,
        layer_token=layer_token,
        input_token=hidden * computed // sharers,
        engine_weights=(weights + tower) * served,
        engine_workspace=workspace_bytes(hidden, shape.vocab_size),
        largest_layer=largest * served,
        kv_token=2 * layers * keys * served,
    )


def _size(model_config: Any, name: str, default: int) -> int:
    """A size from the config. If it varies by layer, a list gives its largest, and an unreadable one `default`."""
    try:
        value = getattr(model_config, name, None)
    except RuntimeError:
        value = None
    return (max(value) if isinstance(value, list) else value) or default
