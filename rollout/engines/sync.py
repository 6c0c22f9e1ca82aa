"""The order of a weight sync, for every engine: pause, load, read back, flush if due, set the version, resume."""

import time
from typing import Protocol, TypeVar

from rollout.engines.base import Synced, Update
from rollout.errors import WrongWeights
from rollout.salt import WeightVersion, sync_action

Staged = TypeVar("Staged")

# An engine reports this in place of a version during a sync. If the sync fails, the engine stays paused and goes on
# reporting it.
BROKEN = "broken"


class SyncSteps(Protocol[Staged]):
    async def stage(self, update: Update, *, whole: bool) -> Staged:
        """Fetch, check and prepare a version while generation goes on. Unless `whole` is set, patches will do."""

    async def pause(self) -> None:
        """Stop the running requests where they are. They keep their KV."""

    async def load(self, staged: Staged) -> None: ...

    async def read_back(self, staged: Staged) -> list[str]:
        """Compare the weights that the engine computes with to `staged`. Returns a line for each wrong weight."""

    async def flush(self) -> None:
        """Forget all KV, including that of running requests."""

    async def set_version(self, version: str) -> None: ...

    async def resume(self) -> None: ...


async def sync_weights(
    engine: SyncSteps[Staged], serving: str, update: Update, *, repair: bool = False
) -> Synced:
    """Bring an engine from the version that it is `serving` to the one in `update`.

    The engine's version is set last. So no salt is ever ahead of the weights, and no token is sampled by weights
    that are not yet proved. If the read-back finds wrong weights, they are loaded whole once more. If they are still
    wrong, the engine stays paused.
    """
    current = WeightVersion.parse(serving)
    action = sync_action(current, update.version, update.last_flush, repair=repair)
    if action == "keep":
        return Synced(serving, proved=update.prove)
    follows = current is not None and update.version.continues(current) and not repair
    staged = await engine.stage(update, whole=not (follows and update.prove))
    await engine.pause()
    began = time.monotonic()
    await engine.set_version(BROKEN)
    await engine.load(staged)
    loaded = time.monotonic()
    wrong = await engine.read_back(staged) if update.prove else []
    proof_seconds = time.monotonic() - loaded
    if wrong:
        staged = await engine.stage(update, whole=True)
        await engine.load(staged)
        if still_wrong := await engine.read_back(staged):
            raise WrongWeights(
                f"The engine does not compute with the weights of version {update.version.number}, even after "
                f"loading them a second time: {_first_few(still_wrong)}. Nothing was sampled from them. If it "
                "quantises or otherwise alters weights as it loads them, set engine.prove_weights=false. In float32 "
                "on a GPU, TF32 rounds them: unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE and VLLM_FLOAT32_MATMUL_PRECISION. "
                "Otherwise the fault is in Saltstream or the engine, and not in your settings: please report it."
            )
    if flushed := bool(wrong) or action == "load_and_flush":
        await engine.flush()
    await engine.set_version(str(update.version))
    await engine.resume()
    return Synced(
        str(update.version),
        time.monotonic() - began,
        flushed,
        proved=update.prove,
        proof_seconds=proof_seconds,
        repaired=_first_few(wrong),
    )


def _first_few(lines: list[str]) -> str:
    return "; ".join(lines[:3]) + (f"; and {len(lines) - 3} more" if lines[3:] else "")
