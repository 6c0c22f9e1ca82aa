"""A two-layer network and two tasks on digits, small enough to take hundreds of RL steps in seconds.

It predicts each digit from the sum of the embeddings of all before it, with a table for each place. That stands in for
attention, which would take most of the time.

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
WIDTH, LAYERS = 48, 2
WARM_REWARD = 0.25

_LAYER = {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
SHAPES = {"embed": (2 * LENGTH, DIGITS, WIDTH), "head": (WIDTH, DIGITS)} | {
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


def _named(weights: Tensor) -> dict[str, Tensor]:
    parts = weights.split([prod(shape) for shape in SHAPES.values()], 1)
    return {name: part.unflatten(1, shape) for (name, shape), part in zip(SHAPES.items(), parts, strict=True)}


def _embedded(w: dict[str, Tensor], tokens: Tensor, first_place: int) -> Tensor:
    """[copies, rows, WIDTH]: the sum of the embeddings of `tokens`."""
    tables = w["embed"][:, first_place : first_place + tokens.shape[-1]]
    return functional.one_hot(tokens, DIGITS).flatten(-2).float() @ tables.flatten(1, 2)


def _next_logprobs(w: dict[str, Tensor], x: Tensor) -> Tensor:
    for layer in range(LAYERS):
        hidden = (functional.layer_norm(x, (WIDTH,)) @ w[f"up{layer}"]).relu_()
        x = x.baddbmm(hidden, w[f"down{layer}"])
    return (functional.layer_norm(x, (WIDTH,)) @ w["head"]).log_softmax(-1)


def _reply(
    weights: Tensor, prompts: Tensor, choose: Callable[[int, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Goes through a reply, whose digit at each place is `choose(place, logprobs)`."""
    w, replies, logprobs = _named(weights), [], []
    x = _embedded(w, prompts, 0)
    for place in range(LENGTH):
        logprobs.append(_next_logprobs(w, x))
        replies.append(choose(place, logprobs[-1]))
        x = x + _embedded(w, replies[-1][..., None], LENGTH + place)
    return torch.stack(replies, 2), torch.stack(logprobs, 2)


def reply_logprobs(weights: Tensor, prompts: Tensor, replies: Tensor) -> Tensor:
    """[copies, rows, LENGTH, DIGITS]: the logprobs of all digits, at each place of the reply."""
    return _reply(weights, prompts, lambda place, _: replies[..., place])[1]


@torch.no_grad()
def sample(weights: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """The replies, and what `reply_logprobs` gives for them."""
    return _reply(
        weights, prompts, lambda _, logprobs: (logprobs - (-torch.rand_like(logprobs).log()).log()).argmax(-1)
    )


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
    scales = {name: (3 * shape[0]) ** -0.5 for name, shape in SHAPES.items()}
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
