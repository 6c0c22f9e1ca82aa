"""Makes torch.cuda answer for the simulated GPU. activation.py calls this right after torch is imported."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

# Dynamo lists torch.cuda's functions when it is imported, so it must see the real ones.
import torch._dynamo

from tests.support import replay
from tests.support.simulated_gpu import card, kernels, memory, operators, streams, waiting

NAME = "Simulated GPU"


def _nothing(*_, **__):
    pass


def _properties(device=None):
    major, minor = card.capability()
    return SimpleNamespace(name=NAME, total_memory=card.total_bytes(), major=major, minor=minor)


def _by_name(module, *names):
    return {name: getattr(module, name) for name in names}


def install():
    operators.register_all()
    kernels.register_all()
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: len(card.visible()),
        "current_device": lambda: 0,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: NAME,
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: card.capability(),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.has_bfloat16(),
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
        "memory_reserved": memory.memory_allocated,
        "max_memory_reserved": memory.max_memory_allocated,
        "set_sync_debug_mode": waiting.set_sync_debug_mode,
        "CUDAGraph": replay.Recording,
        **_by_name(memory, "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"),
        **_by_name(memory, "mem_get_info", "device_memory_used"),
        **_by_name(memory, "get_per_process_memory_fraction", "set_per_process_memory_fraction"),
        **_by_name(streams, "Stream", "Event", "stream", "current_stream", "default_stream", "set_stream"),
        **_by_name(streams, "synchronize", "graph", "is_current_stream_capturing"),
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "graph_pool_handle"), _nothing),
        **dict.fromkeys(("set_rng_state", "manual_seed", "manual_seed_all"), _nothing),
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.Tensor.record_stream = _nothing
    # The compiler would write Triton kernels, which need a real card.
    torch.compile = lambda function, **_: function
