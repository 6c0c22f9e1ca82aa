"""Tries the engine's Triton kernel with no GPU: `python -m tests.support.triton_kernel interpret|compile`.

`interpret` runs its source in Triton's interpreter, through the engine's own self-check. `compile` builds it
for real GPUs, and sees that it fits their shared memory.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollout.engines.embedded import paged_attention, paged_kernel
from rollout.model.models import Layer

CASES = [  # query heads, key heads, head size, window, softcap, dtype
    (12, 2, 128, None, None, torch.bfloat16),
    (4, 2, 16, 9, None, torch.float32),
    (2, 2, 80, 37, 0.5, torch.float32),
    (4, 1, 256, None, 30.0, torch.bfloat16),
    (20, 1, 8, None, None, torch.float32),
    (4, 2, 128, 70, None, torch.float32),
]
SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}  # for a block, on an H100 and on an RTX 3090


def interpret(heads, key_heads, size, window, softcap, dtype):
    paged_attention.paged_attention = paged_kernel.launch
    dtype = torch.float16 if dtype == torch.bfloat16 else dtype  # the interpreter computes with NumPy
    query, key = (torch.empty(1, count, size, dtype=dtype) for count in (heads, key_heads))
    assert paged_attention.check_paged(Layer(0, None, window, softcap), query, key) is None


def compile_(heads, key_heads, size, window, softcap, dtype):
    query, keys = (torch.empty(4, count, size, dtype=dtype) for count in (heads, key_heads))
    table = torch.zeros(4, dtype=torch.int32)
    for capability, shared in SHARED_BYTES.items():
        target = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda device=capability: device,
                get_current_stream=lambda _: 0,
                get_current_target=lambda target=target: target,
            )
        )
        for queries in (1, paged_attention.PREFILL_QUERIES):
            fixed = paged_kernel.constants(query, keys, queries, window or 0, softcap or 0.0)
            built = paged_kernel.paged_attention_kernel.warmup(
                query, keys, keys, query, table, table, 0.1, **fixed, grid=(1,)
            )
            assert built.asm["cubin"] and built.metadata.shared <= shared, built.metadata.shared


if __name__ == "__main__":
    for case in CASES:
        {"interpret": interpret, "compile": compile_}[sys.argv[1]](*case)
        print("ok", case)
