"""Learns which tokens top-k and top-p kept, by asking vLLM for the logprobs of its likeliest tokens.

A token that was left out has a logprob of -inf there. vLLM's own `--return-sampling-mask` would say the same, but it
needs a model runner that the CPU build and some models lack.
"""

from typing import Any

import numpy as np


def logprobs_for(top_k: int) -> int:
    """How many logprobs to ask for. vLLM also keeps every token that ties with the k-th, and in bfloat16 many do."""
    return top_k + max(32, top_k // 4)


def trim_replies() -> None:
    """Make the API server drop the logprobs of -inf. It would otherwise build hundreds of objects at every token."""
    from vllm.v1.engine.logprobs import LogprobsProcessor

    update = LogprobsProcessor.update_from_output

    def trimmed(processor: Any, output: Any) -> None:
        if (top := output.new_logprobs) is not None and top.logprobs.shape[1] > 2:
            # Each row has the sampled token, and then the others from the likeliest down.
            width = int((~np.isneginf(top.logprobs)).sum(1).max(initial=2))
            output.new_logprobs = top._replace(
                logprob_token_ids=top.logprob_token_ids[:, :width], logprobs=top.logprobs[:, :width]
            )
        update(processor, output)

    LogprobsProcessor.update_from_output = trimmed
