"""From hidden states to logprobs. Logits exist only where there is loss, and a chunk at a time."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from buffer.messages import Kept
from rollout.model.devices import to_device
from rollout.model.models import with_forward
from trainer.prefix_tree.packing import Indices
from trainer.prefix_tree.recompute import recomputed

# Logits in one chunk. Each chunk computes a gradient for the whole head, so large ones are faster if they fit.
FEW_LOGITS, MANY_LOGITS = 2**26, 2**28

Head = Callable[[Tensor], Tensor]
"""[rows, hidden size] -> logits, [rows, vocabulary]"""

Pick = Callable[[Tensor, Tensor, float], Tensor]


def pick(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[rows, vocabulary] -> [rows]: each target's logprob. Compiled, it never stores the logits in float32."""
    return -functional.cross_entropy(logits.float() / temperature, targets, reduction="none")


def chunked_logprobs(
    model: Any,
    head: Head,
    hidden: Tensor,
    predictors: Indices,
    targets: Indices,
    temperature: float,
    fused: Pick | None = None,
    *,
    roomy: bool = False,
    kept: Kept | None = None,
) -> Tensor:
    """[targets]: the logprob of each, from the row of `hidden` ([nodes, hidden size]) that `predictors` names.

    Targets that follow the same row share its logits, unless `fused` is given, which takes one for each row.
    With `kept`, each logprob is normalised over the tokens that its target was drawn from.
    """
    fused = None if kept else fused

    def chunk(states: Tensor, rows: Tensor, wanted: Tensor, among: Tensor | None = None) -> Tensor:
        if fused:
            return fused(head(states), wanted, temperature)
        if among is not None:  # [targets, most kept]
            logits = head(states)[rows[:, None], torch.cat([wanted[:, None], among], 1)].float() / temperature
            return logits[:, 0] - logits[:, 1:].masked_fill(among < 0, -torch.inf).logsumexp(-1)
        logits = head(states).float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)[rows, wanted]

    device = hidden.device
    nodes, rows = (
        (predictors, np.arange(len(targets))) if fused else np.unique(predictors, return_inverse=True)
    )
    size = max(1, (MANY_LOGITS if roomy else FEW_LOGITS) // model.config.get_text_config().vocab_size)
    parts, order = [], []
    for index, states in enumerate(hidden.index_select(0, to_device(nodes, device)).split(size)):
        order.append(np.flatnonzero(rows // size == index))
        indices = [rows[order[-1]] % size, targets[order[-1]], *([kept.table(order[-1])] if kept else [])]
        args = (states, *(to_device(array, device) for array in indices))
        last = (index + 1) * size >= len(nodes)  # the backward pass starts with it, so it is stored
        parts.append(chunk(*args) if last else recomputed(chunk, *args))
    return torch.cat(parts).index_select(0, to_device(np.argsort(np.concatenate(order)), device))


def plain_logprobs(
    model: Any,
    tokens: Indices,
    predictors: Indices,
    targets: Indices,
    temperature: float,
    kept: Kept | None = None,
    pixels: dict[str, Tensor] | None = None,
    **inputs: Tensor,
) -> Tensor:
    """Like `chunked_logprobs`, for one sequence and through any causal model's own forward pass.

    Models do various things around their head, such as scaling or capping the logits. So the model itself computes
    each chunk, with a body that only returns hidden states which the real body computed beforehand. `inputs` are
    further arguments for the forward pass, each [tokens, ...]. Those in `pixels` are passed as they are.
    """
    bodies = (model.get_decoder(), model.base_model, getattr(model, "model", None))
    body = next((b for b in bodies if b not in (None, model, model.get_output_embeddings())), None)
    ids = to_device(tokens, model.device)[None]
    inputs = {name: values[None] for name, values in inputs.items()} | (pixels or {})
    if body is None:  # nothing separates the head from the rest, so all the logits are computed at once
        logits = model(input_ids=ids, use_cache=False, **inputs).logits[0]
        return chunked_logprobs(model, lambda rows: rows, logits, predictors, targets, temperature, kept=kept)
    outputs: list[Any] = []

    def with_states(states: Tensor) -> Any:
        output = copy(outputs[0])
        output.last_hidden_state = states[None]
        return output

    def keep_all_and_return_one(*args: Any, **options: Any) -> Any:
        outputs.append(body.forward(*args, **options))
        return with_states(outputs[0].last_hidden_state[0, :1])

    def head(states: Tensor) -> Tensor:
        shell = with_forward(model, body, lambda *_, **__: with_states(states))
        logits: Tensor = shell(input_ids=ids.new_zeros(1, len(states)), use_cache=False).logits[0]
        return logits

    with_forward(model, body, keep_all_and_return_one)(input_ids=ids, use_cache=False, **inputs)
    return chunked_logprobs(
        model, head, outputs[0].last_hidden_state[0], predictors, targets, temperature, kept=kept
    )
