"""Learns which tokens top-k and top-p kept, by asking vLLM for the logprobs of its likeliest tokens.

Those that it left out have a logprob of -inf. vLLM's own `--return-sampling-mask` needs a model runner that the CPU
build and some models lack.
"""

from typing import Any

import numpy as np


def logprobs_for(top_k: int) -> int:
    """vLLM also keeps every token that ties with the k-th, and in bfloat16 many do."""
    return top_k + max(32, top_k // 4)


def trim_replies() -> None:
    """Runs in the API server. It would otherwise build an object for each of hundreds of -inf at every token."""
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
