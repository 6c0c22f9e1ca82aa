"""Runs Hugging Face models on a packed list of tokens, with attention supplied by the caller.

The embedded engine and the trainer both share prefixes between sequences. They pass the model one
row of tokens with explicit positions, and an attention backend that knows which tokens each one may see.
"""

import threading
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from rollout.settings import Dtype

ATTENTION = "saltstream"

# In these architectures tokens interact only through attention, and the attention function is given all its
# options (scale, window, cap). Each architecture is tested against its own plain forward pass.
SUPPORTED = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)

_LOADING = threading.Lock()  # from_pretrained patches torch globally while it runs

transformers.utils.logging.disable_progress_bar()


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None


class AttentionBackend(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are [tokens, heads, head size]."""


def why_unsupported(config: Any) -> str | None:
    """Why a packed list of tokens would give wrong results for this model, if it would."""
    if config.model_type not in SUPPORTED:
        return f"its architecture, {config.model_type}, is not one of {', '.join(SUPPORTED)}"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return f"its {parameters['rope_type']} position encoding changes with the batch's length"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    return None


def load_model(path: str, dtype: Dtype | None, *, packed: bool) -> Any:
    """Load onto the CPU with dropout off. Weights that the files lack are an error, not random.

    A `dtype` of None keeps that of the files, which are then mapped into memory instead of read.
    A `packed` model runs only through `hidden_states`, with an attention backend.
    """
    options = {"attn_implementation": ATTENTION} if packed else {}
    with _LOADING:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False, **options
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it has no weights for {missing[0]}")
    if dtype is None and model.dtype != torch.float32:
        _restore_constants(model)
    return model.eval()


def _restore_constants(model: Any) -> None:
    """Constants such as Gemma's embedding scale are made in the dtype of loading. Make them in float32."""
    from accelerate import init_empty_weights

    config = deepcopy(model.config)
    with _LOADING, init_empty_weights(include_buffers=False):
        exact: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    stored = model.state_dict().keys()
    for name, constant in exact.named_buffers():
        if name not in stored:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, constant)


def hidden_states(model: Any, tokens: Tensor, positions: Tensor, backend: AttentionBackend) -> Tensor:
    """[tokens] -> [tokens, hidden size]"""
    # Given token ids, GPT-2 would read them back from the device to look for padding.
    embedded = model.get_input_embeddings()(tokens[None])
    output = model.base_model(
        inputs_embeds=embedded, position_ids=positions[None], use_cache=False, backend=backend
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def head_logits(model: Any, hidden: Tensor) -> Tensor:
    """[rows, hidden size] -> [rows, vocabulary]"""
    logits: Tensor = model.get_output_embeddings()(hidden)
    cap = getattr(model.config, "final_logit_softcapping", None)
    return torch.tanh(logits.float() / cap) * cap if cap else logits


class AttentionSurvey:
    """An attention backend that computes nothing, and notes what the model's attention layers ask for."""

    def __init__(self) -> None:
        self.layers: list[tuple[Layer, Tensor, Tensor]] = []  # each with a query and a key

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append((layer, query, key))
        return torch.zeros_like(query)

    def run(self, model: Any) -> Tensor:
        tokens = torch.zeros(2, dtype=torch.long, device=model.device)
        return hidden_states(model, tokens, tokens, self)

    def kinds(self) -> list[tuple[Layer, Tensor, Tensor]]:
        """One layer of each kind, to try a kernel on. Windows are narrowed, so that a short input exceeds them."""
        kinds = {}
        for layer, query, key in self.layers:
            narrowed = replace(layer, window=layer.window and min(layer.window, 37))
            kinds[layer.window, layer.softcap, query.shape, key.shape] = (narrowed, query, key)
        return list(kinds.values())


def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Attention over [tokens, heads, head size]. `visible` is [queries, keys], or None for causal."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    sharing = query.shape[1] // key.shape[1]
    if layer.softcap or query.is_cuda:  # CUDA's masked kernel needs as many key heads as query heads
        key, value = (tensor.repeat_interleave(sharing, 1) for tensor in (key, value))
    elif torch.is_grad_enabled():  # or the CPU's backward pass would use only one thread for each key head
        query = query[0].unflatten(0, (-1, sharing))
        key, value = (tensor.transpose(0, 1).expand(-1, sharing, -1, -1) for tensor in (key, value))
    if layer.softcap:
        assert visible is not None
        scores = query @ key.mT * (layer.scale or query.shape[-1] ** -0.5)
        scores = (torch.tanh(scores / layer.softcap) * layer.softcap).masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        output = functional.scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=layer.scale, enable_gqa=True
        )
    return output.flatten(0, 1).transpose(0, 1)


def attention_weights(layer: Layer, query: Tensor, key: Tensor) -> Tensor:
    """[queries, heads, size] and [keys, heads, size] -> [heads, queries, keys]. The queries are the last tokens."""
    scores = torch.einsum("qhd,khd->hqk", query, key) * (layer.scale or query.shape[-1] ** -0.5)
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    positions = torch.arange(len(key), device=key.device)
    distance = positions[-len(query) :, None] - positions
    masked = (distance < 0) | (distance >= (layer.window or len(key)))
    return scores.masked_fill(masked, -torch.inf).softmax(-1)


def plain_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention of one sequence's last tokens, step by step in float32. Tensors are [tokens, heads, head size].

    Fused kernels are checked against this, and it stands in for them on a CPU.
    """
    key, value = (t.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    return torch.einsum("hqk,khd->qhd", attention_weights(layer, query.float(), key), value).to(query)


def _backend_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    backend: AttentionBackend,
    **options: Any,
) -> tuple[Tensor, None]:
    layer = Layer(
        module.layer_idx, options.get("scaling"), options.get("sliding_window"), options.get("softcap")
    )
    return backend.attend(layer, *(tensor[0].transpose(0, 1) for tensor in (query, key, value)))[None], None


transformers.AttentionInterface.register(ATTENTION, _backend_attention)
