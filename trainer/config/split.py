"""Which of its sources' rows a run does not train on."""

from msgspec import Struct


class Split(Struct, frozen=True):
    """A run keeps this from its start, since any change would give its tickets other rows."""

    fraction: float = 0.0  # data.eval_fraction
    seed: int = 0  # it chooses the hold-out. Before format 3 of the run folder, this was run.seed
    # The ids of the rows that evaluation also asks, by the position of their source in data.train.
    left_out: dict[int, list[str]] = {}
