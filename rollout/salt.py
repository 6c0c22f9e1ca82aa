"""Weight versions, the cache salt that is derived from one, and the decision whether a sync loads or flushes."""

from typing import Literal

from msgspec import Struct, field


class WeightVersion(Struct, frozen=True):
    """One version of one run's weights.

    An engine reports the version behind every token that it samples, as the text `run_id:lineage:number`.
    """

    run_id: str
    lineage: str
    number: int = field(name="version")

    def __str__(self) -> str:
        return f"{self.run_id}:{self.lineage}:{self.number}"

    @classmethod
    def parse(cls, text: str) -> "WeightVersion | None":
        """Returns None for text that names no run's weights, such as the "default" of a server that just started."""
        match text.split(":"):
            case [run_id, lineage, number] if number.isdecimal():
                return cls(run_id, lineage, int(number))
        return None

    def continues(self, earlier: "WeightVersion") -> bool:
        """Whether these weights are `earlier`, or were trained from them."""
        same_history = (self.run_id, self.lineage) == (earlier.run_id, earlier.lineage)
        return same_history and self.number >= earlier.number


def salt_for(run_name: str, start: WeightVersion) -> str:
    """The salt of a group that starts at this version.

    vLLM refuses a salt that holds '@' or '/', or that is longer than 128 characters.
    """
    return f"{run_name}:{start.lineage}:v{start.number}"


def sync_action(
    current: WeightVersion | None, target: WeightVersion, last_flush: int, *, repair: bool = False
) -> Literal["keep", "load", "load_and_flush"]:
    """What an engine at `current` does when it is asked to serve `target`.

    An engine never goes back within a run, so a late request from a worker that was frozen is harmless. `last_flush`
    is the newest version that came with a flush. An engine that goes from 3 straight to 6 therefore still flushes if
    `last_flush` is 5.
    """
    if current is None or current.run_id != target.run_id:
        return "load_and_flush"
    if (target.lineage, target.number) < (current.lineage, current.number):
        return "keep"
    if repair or target.lineage != current.lineage or last_flush > current.number:
        return "load_and_flush"
    return "keep" if target == current else "load"
