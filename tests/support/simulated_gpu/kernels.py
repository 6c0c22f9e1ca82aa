"""Puts the reference kernels in the place of flash attention and of the engine's Triton kernel."""

import importlib
import sys
from types import ModuleType

import torch

from tests.support.simulated_gpu import card, operators


def _run_reference(name, args, options):
    # It is imported late, because it imports this project, which may be what is importing torch right now.
    reference = importlib.import_module("tests.support.reference_kernels")
    return operators.run_on_host(getattr(reference, name), name, args, options)


def _flash(name):
    def run(*args, **options):
        if not card.has_bfloat16():
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if args[0].dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return _run_reference(name, args, options)

    return run


def _launch_paged(*args):
    assert all(each.is_contiguous() for each in args if isinstance(each, torch.Tensor)), (
        "the kernel has no strides"
    )
    return _run_reference("paged_attention", args, {})


def register_all():
    operators.register("_flash_attention_forward", _flash("flash_forward"))
    operators.register("_flash_attention_backward", _flash("flash_backward"))
    paged_kernel = ModuleType("rollout.engines.embedded.paged_kernel")
    paged_kernel.launch = _launch_paged
    sys.modules[paged_kernel.__name__] = paged_kernel
