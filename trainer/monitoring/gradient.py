"""Whether a step had anything to learn from. The log's warning and the report's notice both use this."""

from collections.abc import Callable
from typing import Any


def had_no_gradient(grad_norm: float, equal_share: float | None, setting: Callable[[str], Any]) -> bool:
    """`equal_share` is the step's share of groups whose rewards were all equal. `setting` gives a setting's value.

    The gradient of a KL term does not count, since it only leads back to the initial model.
    """
    taught = (setting("teacher.name") or setting("teacher.url")) and setting("teacher.weight")
    # With turn credit, episodes with equal totals can still differ turn by turn.
    equal = equal_share == 1 and setting("trainer.credit") == "episode"
    unrewarded = equal or setting("trainer.advantage") == "none"
    return grad_norm == 0 or bool(setting("trainer.kl_coef") and unrewarded and not taught)
