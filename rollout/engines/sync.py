"""The order of a weight sync, for every engine: pause, load, read back, flush, label, resume."""

import time
from typing import Protocol, TypeVar

from rollout.engines.base import Synced, Update
from rollout.errors import WrongWeights
from rollout.salt import WeightVersion, sync_action

Staged = TypeVar("Staged")

# The engine's label during a sync. If the sync fails it stays, and so does the pause.
BROKEN = "broken"


class SyncSteps(Protocol[Staged]):
    async def stage(self, update: Update, *, whole: bool) -> Staged:
        """Fetch, check and prepare a version while generation goes on. Unless `whole`, it may be as patches."""

    async def pause(self) -> None:
        """Running requests stop where they are, and keep their KV."""

    async def load(self, staged: Staged) -> None: ...

    async def read_back(self, staged: Staged) -> list[str]:
        """A line for each weight that the engine computes with, and that is not what `staged` should have made it."""

    async def flush(self) -> None:
        """Forget all KV, that of running requests too."""

    async def set_label(self, label: str) -> None: ...

    async def resume(self) -> None: ...


async def sync_weights(
    engine: SyncSteps[Staged], label: str, update: Update, *, repair: bool = False
) -> Synced:
    """Bring an engine that has `label` to `update`.

    The label changes last. So no salt is ahead of the weights, and no token is sampled by weights that are not
    proved. Wrong weights are loaded whole once more, and if they are still wrong the engine stays paused.
    """
    current = WeightVersion.parse(label)
    action = sync_action(current, update.label, update.last_flush, repair=repair)
    if action == "keep":
        return Synced(label, proved=update.prove)
    follows = current is not None and update.label.continues(current) and not repair
    staged = await engine.stage(update, whole=not (follows and update.prove))
    await engine.pause()
    began = time.monotonic()
    await engine.set_label(BROKEN)
    await engine.load(staged)
    loaded = time.monotonic()
    wrong = await engine.read_back(staged) if update.prove else []
    proof_seconds = time.monotonic() - loaded
    if wrong:
        staged = await engine.stage(update, whole=True)
        await engine.load(staged)
        if still_wrong := await engine.read_back(staged):
            raise WrongWeights(
                f"The engine does not compute with the weights of version {update.label.version}, even after "
                f"loading them a second time: {_first_few(still_wrong)}. Nothing was sampled from them. If it "
                "quantises or otherwise alters weights as it loads them, set engine.prove_weights=false. In float32 "
                "on a GPU, TF32 rounds them: unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE and VLLM_FLOAT32_MATMUL_PRECISION. "
                "Otherwise the fault is in Saltstream or the engine, and not in your settings: please report it."
            )
    if flushed := bool(wrong) or action == "load_and_flush":
        await engine.flush()
    await engine.set_label(str(update.label))
    await engine.resume()
    return Synced(
        str(update.label),
        time.monotonic() - began,
        flushed,
        proved=update.prove,
        proof_seconds=proof_seconds,
        repaired=_first_few(wrong),
    )


def _first_few(lines: list[str]) -> str:
    return "; ".join(lines[:3]) + (f"; and {len(lines) - 3} more" if lines[3:] else "")
