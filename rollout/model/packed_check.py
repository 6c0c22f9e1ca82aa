"""Finds out whether a model gives its own results on a packed list of tokens, by trying it.

There is no list of architectures. A small tree of tokens goes through the packed model, and each of its paths
through the model's own eager forward pass. Their logits differ if, say, the model builds something into its masks
that it does not tell the attention function.

In 16 bits, rounding could hide a slight leak from one branch into the next. So the first branch is filled with NaN,
which must reach no other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rollout.model.models import Layer, attention, head_logits, hidden_states
from rollout.model.recurrent import run_layer

STEM, BRANCHES, BRANCH = 8, 4, 6
WINDOW = 5  # masks are narrowed to this for the check, so that the small tree exceeds them
_MASK_WIDTHS = ("sliding_window", "attention_chunk_size")

# The largest mean error that counts as rounding, relative to the spread of a token's logits.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}


class _SmallTree:
    """A stem and its branches. It is the packed model's attention backend and its recurrence."""

    def __init__(self, device: torch.device, window: int | None) -> None:
        nodes = torch.arange(STEM + BRANCHES * BRANCH, device=device)
        stem, branches = nodes[:STEM], nodes[STEM:].view(BRANCHES, BRANCH)
        self.paths = torch.cat([stem.expand(BRANCHES, -1), branches], 1)
        self.tokens = 40 + 7 * nodes % 83  # ordinary text in any vocabulary
        self.positions = torch.where(nodes < STEM, nodes, STEM + (nodes - STEM) % BRANCH)
        self._distance = nodes[: STEM + BRANCH, None] - nodes[: STEM + BRANCH]  # from key to query, in a path
        self._window = window

    def poison(self, _embeddings: nn.Module, _tokens: object, embedded: Tensor) -> Tensor:
        return embedded.index_fill(-2, self.paths[0, STEM:], torch.nan)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # A layer may have noted its window when it was built, before the config was narrowed.
        window = WINDOW if layer.window and layer.window == self._window else layer.window
        visible = (self._distance >= 0) & (self._distance < (window or len(key)))
        return _by_node(
            torch.stack([attention(layer, query[p], key[p], value[p], visible) for p in self.paths])
        )

    def recur(self, layer: nn.Module, states: Tensor) -> Tensor:
        return _by_node(run_layer(layer, states[self.paths]))


def _by_node(by_path: Tensor) -> Tensor:
    return torch.cat([by_path[-1, :STEM], by_path[:, STEM:].flatten(0, 1)])


def why_length_matters(config: Any) -> str | None:
    """This shows only on long inputs, so it is read from the config."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return f"its {parameters['rope_type']} position encoding changes with the batch's length"
    return None


@torch.no_grad()
def why_not_packed(model: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    """None if the packed `model`, which computes in `dtype`, agrees with its plain self."""
    if (reason := why_length_matters(model.config)) or device.type == "meta":
        return reason
    try:
        config = model.config.get_text_config()
        tree = _SmallTree(device, getattr(config, "sliding_window", None))
        with _changed(config, {name: WINDOW for name in _MASK_WIDTHS if getattr(config, name, None)}):
            with model.get_input_embeddings().register_forward_hook(tree.poison):
                hidden = hidden_states(model, tree.tokens, tree.positions, tree, tree.recur)
            packed = head_logits(model, hidden[tree.paths[1:, STEM:].flatten()]).float()
            with _changed(model.config, {"_attn_implementation": "eager"}):
                output = model(input_ids=tree.tokens[tree.paths[1:]], use_cache=False)
            plain = output.logits[:, STEM:].flatten(0, 1).float()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # model code that was not written for this can fail in any way
        return f"it cannot run on packed tokens ({type(failure).__name__}: {' '.join(str(failure).split())[:200]})"
    if packed.isnan().any() and not plain.isnan().any():
        return "packed tokens of one sequence would affect those of the next"
    error = float(((packed - plain).std(-1) / plain.std(-1).clamp(min=1e-30)).mean())
    if not error > _TOLERANCE[dtype]:  # weights that give NaN either way are for the probe to report
        return None
    return f"on packed tokens its logits are off by {error:.2g} of their spread"


@contextmanager
def _changed(config: Any, values: dict[str, object]) -> Iterator[None]:
    before = {name: getattr(config, name) for name in values}
    try:
        config.update(values)
        yield
    finally:
        config.update(before)
