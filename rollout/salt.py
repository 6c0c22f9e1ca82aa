"""Weight versions, the cache salt that is derived from one, and the decision whether a sync loads or flushes."""

from typing import Literal

from msgspec import Struct


class WeightVersion(Struct, frozen=True):
    """Which weights an engine is serving. As text it is the engine's label, reported with every token."""

    run_id: str
    lineage: str
    version: int

    def __str__(self) -> str:
        return f"{self.run_id}:{self.lineage}:{self.version}"

    @classmethod
    def parse(cls, text: str) -> "WeightVersion | None":
        """None for a label that no run gave, such as that of a server just started."""
        match text.split(":"):
            case [run_id, lineage, version] if version.isdecimal():
                return cls(run_id, lineage, int(version))
        return None

    def continues(self, earlier: "WeightVersion") -> bool:
        """Whether these weights are `earlier`, or were trained from them."""
        same_history = (self.run_id, self.lineage) == (earlier.run_id, earlier.lineage)
        return same_history and self.version >= earlier.version


def salt_for(run_name: str, start: WeightVersion) -> str:
    """The one salt of a group. vLLM refuses '@' and '/' in it, and over 128 characters."""
    return f"{run_name}:{start.lineage}:v{start.version}"


def sync_action(
    current: WeightVersion | None, target: WeightVersion, last_flush: int, *, repair: bool = False
) -> Literal["keep", "load", "load_and_flush"]:
    """What an engine at `current` does when asked to serve `target`.

    It never goes back within a run, so a late request from a worker that was frozen is harmless.
    """
    if current is None or current.run_id != target.run_id:
        return "load_and_flush"
    if (target.lineage, target.version) < (current.lineage, current.version):
        return "keep"
    if repair or target.lineage != current.lineage or last_flush > current.version:
        return "load_and_flush"
    return "keep" if target == current else "load"
