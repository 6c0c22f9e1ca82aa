"""Runs Hugging Face models on a packed list of tokens, with attention supplied by the caller.

The embedded engine and the trainer both share prefixes between sequences. They pass the model one
row of tokens with explicit positions, and an attention backend that knows which tokens each one may see.
"""

import threading
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from rollout.model.recurrent import Recurrence
from rollout.settings import Dtype

ATTENTION = "saltstream"

# Tensors that a model hands to its attention function, and that we apply or have no need for.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}

_LOADING = threading.Lock()  # from_pretrained patches torch globally while it runs

transformers.utils.logging.disable_progress_bar()


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int  # counts the calls of a pass, since a model may run one layer several times
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None = (
        None  # [heads]: the score of an extra key that every query sees, and whose value is 0
    )


class AttentionBackend(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are [tokens, heads, head size]."""


class _Pass:
    """What a model hands down to its attention function."""

    def __init__(self, backend: AttentionBackend) -> None:
        self.attend, self.calls = backend.attend, count()


def load_model(path: str, dtype: Dtype | None, *, packed: bool) -> Any:
    """Load onto the CPU with dropout off. Weights that the files lack are an error, not random.

    A `dtype` of None keeps that of the files, which are then mapped into memory instead of read.
    A `packed` model runs only through `hidden_states`. `why_not_packed` says whether that gives its own results.
    """
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    model = _without_tower(_load(class_for(config), path, dtype))
    if dtype is None and model.dtype != torch.float32:
        _restore_constants(model)
    if packed:
        model.config._attn_implementation = ATTENTION
        # GPT-2 would read its token ids back from the device, to look for padding.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    return model.eval()


def load_with_tower(path: str) -> Any:
    """A whole vision-language model, with its weights mapped into memory."""
    return _load(transformers.AutoModelForImageTextToText, path, None).eval()


def model_without_weights(config: Any) -> Any:
    with _LOADING, torch.device("meta"):
        return _without_tower(class_for(config).from_config(deepcopy(config)))


def tower_weights(config: Any) -> int:
    """How many weights a vision-language model has outside its language model."""
    with _LOADING, torch.device("meta"):
        model: Any = transformers.AutoModelForImageTextToText.from_config(deepcopy(config))
    return int(model.base_model.num_parameters() - model.get_decoder().num_parameters())


def class_for(config: Any) -> Any:
    """Some vision-language models have no class for text alone."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _load(auto_class: Any, path: str, dtype: Dtype | None) -> Any:
    with _LOADING:
        model, report = auto_class.from_pretrained(
            path, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it has no weights for {missing[0]}")
    return model


def _without_tower(model: Any) -> Any:
    """Only the language model is trained and synced. `rollout.model.tower` loads the rest, if the run has images."""
    if class_for(model.config) is transformers.AutoModelForImageTextToText:
        decoder = model.get_decoder()
        for name, part in list(model.base_model.named_children()):
            if decoder not in part.modules():
                setattr(model.base_model, name, None)
    return model


def _restore_constants(model: Any) -> None:
    """Constants such as Gemma's embedding scale are made in the dtype of loading. Make them in float32."""
    from accelerate import init_empty_weights

    config = deepcopy(model.config)
    with _LOADING, init_empty_weights(include_buffers=False):
        exact = _without_tower(class_for(config).from_config(config, dtype=torch.float32))
    stored = model.state_dict().keys()
    for name, constant in exact.named_buffers():
        if name not in stored:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, constant)


def hidden_states(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    backend: AttentionBackend,
    recurrence: Recurrence | None = None,
    with_images: dict[str, Any] | None = None,
    **inputs: Tensor,
) -> Tensor:
    """[tokens] -> [tokens, hidden size]. A model with recurrent layers needs a `recurrence`.

    `inputs` are further arguments for the model's forward pass, each [tokens, ...]. `with_images` is from
    `tower.lay_in`, and takes the place of the tokens and their positions.
    """
    output = (model.get_decoder() if with_images else model.base_model)(
        **with_images or {"input_ids": tokens[None], "position_ids": positions[None]},
        use_cache=False,
        backend=_Pass(backend),
        recurrence=recurrence,
        **{name: values[None] for name, values in inputs.items()},
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def with_forward(model: Any, part: Any, forward: Callable[..., Any]) -> Any:
    """A shallow copy of `model`, in which the submodule `part` runs `forward` in place of its own.

    Only the modules on the way to `part` are copied, and no weight is. `model` itself is not changed.
    """
    shell = copy(model)
    if model is part:
        shell.forward = forward
    else:
        shell._modules = model._modules | {
            name: with_forward(child, part, forward)
            for name, child in model._modules.items()
            if child is not None and part in child.modules()
        }
    return shell


class _BodyOutput(tuple[Tensor]):
    """What a model's body returns, with nothing in it but the hidden states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def head_logits(model: Any, hidden: Tensor) -> Tensor:
    """[rows, hidden size] -> [rows, vocabulary]

    Models scale or cap their logits, each in its own way. So this runs the model's own forward pass, on a shallow
    copy whose body only returns `hidden`.
    """
    states = hidden[None]
    shell = with_forward(model, model.base_model, lambda *_, **__: _BodyOutput([states]))
    logits: Tensor = shell.forward(inputs_embeds=states).logits.squeeze(0)
    return logits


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
            kinds[layer.window, layer.softcap, layer.sinks is None, query.shape, key.shape] = (
                narrowed,
                query,
                key,
            )
        return list(kinds.values())


def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Attention over [tokens, heads, head size]. `visible` is [queries, keys], or None for causal."""
    if layer.sinks is not None:
        return _with_sinks(layer, query, key, value, visible)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    sharing = query.shape[1] // key.shape[1]
    # CUDA's masked kernel needs as many key heads as query heads.
    if sharing > 1 and (layer.softcap or query.is_cuda):
        key, value = (tensor.repeat_interleave(sharing, 1) for tensor in (key, value))
    elif sharing > 1 and torch.is_grad_enabled():
        # Otherwise the CPU's backward pass would use only one thread for each key head.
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


def _with_sinks(layer: Layer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Sinks as ordinary attention, so that they need no kernel of their own.

    Heads get one more dimension, in which each query holds its sink's score. One more key, which comes first,
    is 1 there and 0 elsewhere. All other keys are 0 there.
    """
    assert layer.sinks is not None
    size = query.shape[-1]
    scale, extra = layer.scale or size**-0.5, 8  # kernels want head sizes in multiples of 8
    scores = functional.pad((layer.sinks / scale).to(query.dtype)[:, None], (0, extra - 1))
    query = torch.cat([query, scores.expand(len(query), -1, -1)], -1)
    key, value = (functional.pad(tensor, (0, extra, 0, 0, 1, 0)) for tensor in (key, value))
    key[0, :, size] = 1
    plain = replace(layer, scale=scale, sinks=None)
    if visible is None:  # the causal mask needs as many queries as keys
        return attention(plain, functional.pad(query, (0, 0, 0, 0, 1, 0)), key, value, None)[1:, :, :size]
    return attention(plain, query, key, value, functional.pad(visible, (1, 0), value=True))[..., :size]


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

    Fused kernels are checked against this.
    """
    key, value = (t.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    return torch.einsum("hqk,khd->qhd", attention_weights(layer, query.float(), key), value).to(query)


def _backend_attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    backend: _Pass,
    **options: Any,
) -> tuple[Tensor, None]:
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}
    if attention_mask is not None or tensors - _KNOWN_TENSORS:
        raise NotImplementedError(
            f"its attention has its own {min(tensors - _KNOWN_TENSORS, default='mask')}"
        )
    layer = Layer(next(backend.calls), *map(options.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    size = value.shape[-1]
    if narrower := query.shape[-1] - size:  # as in DeepSeek's latent attention. Backends take one head size
        value = functional.pad(value, (0, narrower))
    output = backend.attend(layer, *(tensor[0].transpose(0, 1) for tensor in (query, key, value)))[None]
    return output[..., :size] if narrower else output, None


transformers.AttentionInterface.register(ATTENTION, _backend_attention)
