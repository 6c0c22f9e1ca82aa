"""How the tokens' losses are averaged over a batch."""

from trainer.sample import Sample


def average_over_tokens(samples: list[Sample]) -> None:
    """Give every sampled token of the batch the same weight, including those that have no advantage.

    The weights are fixed before packing, so the gradient does not depend on how the batch is split into passes.
    """
    tokens = sum(len(sample.sequence.logprobs) for sample in samples)
    for sample in samples:
        sample.loss_weight = 1 / tokens
