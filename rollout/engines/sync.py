"""The order of a weight sync, for every engine: pause, load, flush, label, resume."""

import time
from typing import Protocol, TypeVar

from rollout.engines.base import Synced, Update
from rollout.salt import WeightVersion, sync_action

Staged = TypeVar("Staged")

# The engine's label during a sync. If the sync fails it stays, and workers reject what is sampled under it.
BROKEN = "broken"


class SyncSteps(Protocol[Staged]):
    async def stage(self, location: str) -> Staged:
        """Fetch and check a version while generation goes on."""

    async def pause(self) -> None:
        """Running requests stop where they are, and keep their KV."""

    async def load(self, staged: Staged) -> None: ...

    async def flush(self) -> None:
        """Forget all KV, that of running requests too."""

    async def set_label(self, label: str) -> None: ...

    async def resume(self) -> None: ...


async def sync_weights(
    engine: SyncSteps[Staged], label: str, update: Update, *, repair: bool = False
) -> Synced:
    """Bring an engine that has `label` to `update`. The label changes last, so no salt is ahead of the weights."""
    action = sync_action(WeightVersion.parse(label), update.label, update.last_flush, repair=repair)
    if action == "keep":
        return Synced(label)
    staged = await engine.stage(update.path)
    try:
        await engine.pause()
        began = time.monotonic()
        await engine.set_label(BROKEN)
        await engine.load(staged)
        if action == "load_and_flush":
            await engine.flush()
        await engine.set_label(str(update.label))
    finally:
        await engine.resume()
    return Synced(str(update.label), time.monotonic() - began, action == "load_and_flush")
