"""Makes vLLM take top-p's nucleus from the whole vocabulary, when top-k is only our cap on the nucleus's size."""

from functools import cache, partial
from typing import Any

from rollout.model.nucleus import share_within_cap


@cache
def take_nucleus_first() -> None:
    """Wrap the two functions through which vLLM's model runners apply top-k and top-p."""
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    sampler.apply_top_k_top_p_pytorch = partial(_truncate, sampler.apply_top_k_top_p_pytorch)
    if sampler.HAS_TRITON:
        sampler.apply_top_k_top_p_triton = partial(_truncate, sampler.apply_top_k_top_p_triton)


def _truncate(original: Any, logits: Any, k: Any, p: Any, **options: Any) -> Any:
    return original(logits, k, p if k is None or p is None else share_within_cap(logits, k, p), **options)
