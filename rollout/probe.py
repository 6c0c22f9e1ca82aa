"""Judges whether an engine computes what the trainer does. docs/freshness.md has the measurements."""

import numpy as np

from buffer.messages import Weights
from rollout.errors import WrongWeights

TOLERANCE = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.15}
"""The largest mean gap in logprob that counts as numerical noise."""


def tolerance(dtype: str) -> float:
    return TOLERANCE.get(dtype, TOLERANCE["bfloat16"])


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=tolerance)


def check_probe(weights: Weights, scored: list[float], allowed: float, engine: str, *, first: bool) -> None:
    """`first` means that no version has passed on this engine yet."""
    assert weights.probe is not None
    expected = weights.probe.logprobs
    gap = float(np.abs(np.subtract(scored, expected)).mean()) if len(scored) == len(expected) else np.nan
    if gap <= allowed:
        return
    if np.isnan(gap):
        cause = "It gave no finite logprobs, so its weights or its dtype are broken."
    elif first:
        cause = (
            "It probably holds a different model or config, is quantised, or kept part of its old weights "
            "(such as a tied output head). Start it on the run's model.name with python -m rollout.vllm_server."
        )
    else:
        cause = (
            "Earlier versions passed, so the reload probably kept some old weights, such as the output head of "
            "a model with tied embeddings. Start vLLM with python -m rollout.vllm_server, which corrects that."
        )
    raise WrongWeights(
        f"The engine ({engine}) failed the probe for version {weights.version}: its logprobs are {gap:.2g} "
        f"from the trainer's on average, and {allowed:g} is allowed. {cause}"
    )
