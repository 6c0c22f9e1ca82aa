"""A two-layer transformer and two tasks on digits, small enough to take hundreds of RL steps in seconds.

Many copies of the model train at once, each with its own seed and learning rate. Their weights are the rows of one
matrix, so every tensor here begins with a dimension of copies.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

DIGITS, LENGTH = 10, 6  # a prompt and a reply each have LENGTH digits
WIDTH, HEADS, LAYERS = 48, 4, 2
WARM_REWARD = 0.25

_LAYER = {
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 2 * WIDTH),
    "down": (2 * WIDTH, WIDTH),
}
SHAPES = {"embed": (DIGITS, WIDTH), "place": (2 * LENGTH, WIDTH), "head": (WIDTH, DIGITS)} | {
    f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in _LAYER.items()
}


class Task(NamedTuple):
    example: Callable[[Tensor], Tensor]  # a right reply to each prompt, for the warm start
    is_right: Callable[[Tensor, Tensor], Tensor]


def _absent(prompts: Tensor) -> Tensor:
    return functional.one_hot(prompts, DIGITS).sum(-2) == 0


def _avoiding(prompts: Tensor) -> Tensor:
    reply, allowed = [], _absent(prompts).float()
    for _ in range(LENGTH):
        choices = allowed * (1 - functional.one_hot(reply[-1], DIGITS)) if reply else allowed
        reply.append((choices * torch.rand_like(choices)).argmax(-1))
    return torch.stack(reply, -1)


def _avoids(prompts: Tensor, replies: Tensor) -> Tensor:
    return _absent(prompts).gather(-1, replies).all(-1) & (replies.diff() != 0).all(-1)


TASKS = {
    # One reply is right: the prompt's digits in order.
    "sort": Task(
        lambda prompts: prompts.sort().values, lambda p, replies: (replies == p.sort().values).all(-1)
    ),
    # Many are right: any digits that the prompt lacks, with none twice in a row.
    "avoid": Task(_avoiding, _avoids),
}


def forward(weights: Tensor, tokens: Tensor, cache: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
    """Logprobs [copies, rows, tokens, DIGITS]. A `cache` has the keys and values before `tokens`, and is extended."""
    copies, rows, length = tokens.shape
    parts = weights.split([prod(shape) for shape in SHAPES.values()], 1)
    w = {name: part.unflatten(1, shape) for (name, shape), part in zip(SHAPES.items(), parts, strict=True)}
    start = cache[0][0].shape[2] if cache else 0

    def normed(x: Tensor) -> Tensor:
        return functional.layer_norm(x, (WIDTH,))

    x = functional.one_hot(tokens.flatten(1), DIGITS).float() @ w["embed"]
    x = x + w["place"][:, start : start + length].repeat(1, rows, 1)
    for layer in range(LAYERS):
        mixed = (normed(x) @ w[f"qkv{layer}"]).view(copies * rows, length, 3, HEADS, -1)
        query, key, value = mixed.permute(2, 0, 3, 1, 4)
        if cache is not None:
            if start:
                key, value = torch.cat([cache[layer][0], key], 2), torch.cat([cache[layer][1], value], 2)
            cache[layer : layer + 1] = [(key, value)]
        seen = functional.scaled_dot_product_attention(query, key, value, is_causal=not start)
        x = x + seen.transpose(1, 2).reshape(copies, -1, WIDTH) @ w[f"out{layer}"]
        x = x + (normed(x) @ w[f"up{layer}"]).relu() @ w[f"down{layer}"]
    return (normed(x) @ w["head"]).log_softmax(-1).view(copies, rows, length, DIGITS)


def reply_logprobs(weights: Tensor, prompts: Tensor, replies: Tensor) -> Tensor:
    """[copies, rows, LENGTH, DIGITS]: the logprobs of all digits, at each place of the reply."""
    return forward(weights, torch.cat([prompts, replies[..., :-1]], -1))[:, :, LENGTH - 1 :]


@torch.no_grad()
def sample(weights: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """The replies, and what `reply_logprobs` gives for them."""
    cache, tokens, replies, logprobs = [], prompts, [], []
    for _ in range(LENGTH):
        logprobs.append(last := forward(weights, tokens, cache)[:, :, -1])
        tokens = (last - torch.empty_like(last).exponential_().log()).argmax(-1, keepdim=True)
        replies.append(tokens)
    return torch.cat(replies, -1), torch.stack(logprobs, 2)


def of_tokens(logprobs: Tensor, replies: Tensor) -> Tensor:
    return logprobs.gather(-1, replies[..., None])[..., 0]


def new_prompts(copies: int, rows: int) -> Tensor:
    return torch.randint(DIGITS, (copies, rows, LENGTH))


def mean_reward(weights: Tensor, task: Task, rows: int = 1024) -> Tensor:
    prompts = new_prompts(len(weights), rows)
    return task.is_right(prompts, sample(weights, prompts)[0]).float().mean(1)


def warm_start(task: Task) -> Tensor:
    """One copy, trained on examples until a quarter of its replies are right."""
    torch.manual_seed(0)
    scales = {
        name: 1.0 if name in ("embed", "place") else (3 * shape[0]) ** -0.5 for name, shape in SHAPES.items()
    }
    weights = torch.cat([scales[name] * torch.randn(1, prod(shape)) for name, shape in SHAPES.items()], 1)
    optimizer = torch.optim.Adam([weights.requires_grad_()], 1e-3)
    while mean_reward(weights, task) < WARM_REWARD:
        for _ in range(5):
            prompts = new_prompts(1, 64)
            replies = task.example(prompts)
            optimizer.zero_grad()
            (-of_tokens(reply_logprobs(weights, prompts, replies), replies).mean()).backward()
            optimizer.step()
    return weights.detach()
