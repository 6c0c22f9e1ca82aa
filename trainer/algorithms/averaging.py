"""How the tokens' losses are averaged over an update. With one episode of 2 sampled tokens and one of 8:

                a token of the first    a token of the second
    token       1 / 10                  1 / 10
    sequence    1 / (2 x 2)             1 / (2 x 8)
    constant    1 / (2 x L)             1 / (2 x L)             L is generator.max_new_tokens

The weights are fixed before packing, so the gradient does not depend on how the samples are split into passes.
"""

from trainer.sample import Sample
from trainer.settings import Config


def weigh_episodes(episodes: list[list[Sample]], config: Config) -> None:
    """Each item has the samples of one episode. Those with no advantage count too."""
    lengths = [sum(len(sample.sequence.logprobs) for sample in own) for own in episodes]
    total, count = sum(lengths), len(episodes)
    for own, length in zip(episodes, lengths, strict=True):
        divisors = {
            "token": total,
            "sequence": count * length,
            "constant": count * config.generator.max_new_tokens,
        }
        for sample in own:
            sample.loss_weight = 1 / divisors[str(config.trainer.loss_average)]
            sample.metric_weight = 1 / total
