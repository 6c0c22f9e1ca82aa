"""Judges whether an engine computes what the trainer does. docs/freshness.md has the measurements.

The read-back proves that the engine has the right weights. The probe tests what the engine does with them, which
depends on the model's config, the engine's loader and its kernels.
"""

import numpy as np

from buffer.messages import Probe

TOLERANCE = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.15}
"""The largest mean gap in logprob that counts as numerical noise."""


# Kernels round differently from one batch to the next, so a probe that fails is tried again.
TRIES = 3


def tolerance(dtype: str, chosen: float | None = None) -> float:
    """The allowed gap: `chosen`, which is `engine.probe_tolerance`, or else the noise of `dtype`."""
    return chosen or TOLERANCE.get(dtype, TOLERANCE["bfloat16"])


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=tolerance)


def mean_gap(probe: Probe, scored: list[float]) -> float:
    if len(scored) != len(probe.logprobs):
        return np.nan
    return float(np.abs(np.subtract(scored, probe.logprobs)).mean())


def explain(gap: float, allowed: float, *, first: bool, proved: bool) -> str:
    """Why a probe failed. `first` means that no version has passed on this engine yet."""
    if np.isnan(gap):
        return "It gave no finite logprobs, so the model may overflow in its dtype."
    found = f"Its logprobs are {gap:.2g} from the trainer's on average, and {allowed:g} is allowed."
    if not proved:
        cause = "Its weights were not read back, so they may be wrong."
    elif first:
        cause = (
            "The published weights were read back from it exactly, so it computes something else with them. Either "
            "it was started on a different model or config than model.name, or the fault is in its kernels or in "
            "Saltstream."
        )
    else:
        cause = (
            "Its weights were read back exactly and earlier versions passed, so this is probably rounding."
        )
    return f"{found} {cause} To accept such a gap, raise engine.probe_tolerance."
