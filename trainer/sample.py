"""The one thing that the trainer trains on: a sequence of tokens, with arrays over all of those tokens."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buffer.messages import TokenSequence

Arrays = dict[str, NDArray[Any]]


@dataclass
class Sample:
    """A sequence as an engine sampled it, and what the steps in trainer/algorithms/ have added to it.

    Every array is [tokens, ...]. Its entry i belongs to `sequence.tokens[i]`, whether that token was sampled or not:

        tokens        [What,  is, 2+2,   ?,  It,  is,   4]
        sampled                               x    x    x
        advantages    [   0,   0,   0,   0, 0.5, 0.5, 0.5]

    The loss gets each array's entries at the sampled tokens.
    """

    sequence: TokenSequence
    advantages: NDArray[np.float32]
    start_version: int = 0
    # The batch's loss is the sum of the sampled tokens' losses, each multiplied by its sample's weight.
    loss_weight: float = 1.0
    # The same for a term's metric, which is a mean over tokens however the loss is averaged.
    metric_weight: float = 1.0
    # The loss finds these in `LossInputs.arrays`.
    arrays: Arrays = field(default_factory=dict)
    # The model's forward pass gets each of these as a keyword argument. The loss finds them in `arrays` too.
    model_inputs: Arrays = field(default_factory=dict)

    @classmethod
    def of(cls, sequence: TokenSequence, start_version: int = 0) -> "Sample":
        """A sample with no advantage yet. The sequence's own arrays get a 0 at each token that was not sampled."""
        length = len(sequence.tokens)
        sample = cls(sequence, np.zeros(length, np.float32), start_version)
        for name, values in sequence.arrays.items():
            sample.arrays[name] = np.zeros((length, *values.shape[1:]), values.dtype)
            sample.arrays[name][sequence.sampled()] = values
        return sample

    @property
    def context(self) -> NDArray[np.int32]:
        """The tokens that the model must read, which are all those before the last sampled one."""
        return self.sequence.tokens[: self.sequence.spans[-1].end - 1]
