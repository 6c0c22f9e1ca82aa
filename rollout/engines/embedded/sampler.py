"""Draws each request's next token, from its own seed."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.engines.embedded.scheduler import Job
from rollout.model.devices import to_device
from rollout.model.models import head_logits
from rollout.model.nucleus import share_within_cap

BLOCK = 128  # tokens
ALMOST_ONE = 1 - 2**-50  # at 1, a draw would fall past the last token that has any probability

Draw = tuple[int, float, list[int]]
"""A token, its logprob, and the tokens that it was drawn from, unless that was all of them."""


def sample(model: Any, hidden: Tensor, rows: dict[int, int], jobs: list[Job]) -> list[Draw]:
    """`hidden` is [new tokens, hidden size], and `rows` has the row of each slot in it."""
    # Jobs with the same prefix and settings share a distribution, so `uniform` is [distributions, draws].
    shared: dict[tuple[int, float, int, float], int] = {}
    drawn: Counter[int] = Counter()
    places = []
    for job in jobs:
        request = job.request
        row = shared.setdefault(
            (rows[job.slots[-1]], request.temperature, request.top_k, request.top_p), len(shared)
        )
        places.append((row, drawn[row]))
        drawn[row] += 1
    at = tuple(np.array(places).T)
    uniform = np.zeros((len(shared), max(drawn.values())))
    uniform[at] = [job.random.random() for job in jobs]

    device = hidden.device
    sources, temperatures, top_k, top_p = map(np.array, zip(*shared, strict=True))
    greedy = temperatures == 0
    divisors = to_device(np.where(greedy, 1, temperatures).astype(np.float32)[:, None], device)
    logits = head_logits(model, hidden.index_select(0, to_device(sources, device))) / divisors
    kept = _truncate(logits, top_k, top_p) if top_k.any() else None
    logprobs = logits.log_softmax(-1)  # [distributions, vocabulary]
    tokens = _draw(logprobs.exp(), to_device(uniform, device))
    tokens.clamp_(max=logprobs.shape[1] - 1)  # a row of NaN draws from the padding
    if greedy.any():
        tokens = logprobs.argmax(-1, keepdim=True).where(to_device(greedy, device)[:, None], tokens)
    # Stacked, so that a single copy brings both back from the device.
    chosen, their_logprobs = torch.stack([tokens.double(), logprobs.gather(1, tokens).double()]).cpu().numpy()
    sets = [[] for _ in shared] if kept is None else [ids[ids >= 0].tolist() for ids in kept.cpu().numpy()]
    choices = [sets[row] for row, _ in places]
    return list(zip(chosen[at].astype(int).tolist(), their_logprobs[at].tolist(), choices, strict=True))


def _draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[distributions, draws]: the token at which each distribution's running sum passes each uniform number.

    It finds a block of tokens and then the token in it, since a running sum of the whole vocabulary is slow.
    """
    if padding := -probabilities.shape[1] % BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    block, within = _find(blocks.sum(-1), uniform)
    chosen = blocks.gather(1, block[..., None].expand(-1, -1, BLOCK))
    return block * BLOCK + _find(chosen, within[..., None])[0][..., 0]


def _find(weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """The item that lies at each fraction of the weights' sum, and the fraction of that item which comes before it."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    targets = fractions.clamp(0, ALMOST_ONE) * ends[..., -1:]
    found = torch.searchsorted(ends, targets, right=True).clamp_(max=weights.shape[-1] - 1)
    return found, 1 - (ends.gather(-1, found) - targets) / weights.gather(-1, found)


def _truncate(logits: Tensor, top_k: np.ndarray[Any, Any], top_p: np.ndarray[Any, Any]) -> Tensor:
    """Sets the logits that top-k and then top-p leave out to -inf, in the rows whose `top_k` is not 0.

    Returns [distributions, largest top-k]: the ids that are left in those rows, padded with -1.
    """
    k, p = (to_device(values[:, None], logits.device) for values in (top_k, top_p.astype(np.float32)))
    p = share_within_cap(logits, k[:, 0], p[:, 0])[:, None]
    best, ids = logits.topk(min(int(top_k.max()), logits.shape[1]))
    keep = torch.arange(best.shape[1], device=logits.device) < k
    probabilities = best.masked_fill(~keep, -torch.inf).softmax(-1)
    keep &= (probabilities.cumsum(-1) - probabilities < p) | (p == 1)
    allowed = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, keep) | (k == 0)
    logits.masked_fill_(~allowed, -torch.inf)
    return ids.masked_fill(~keep, -1)
