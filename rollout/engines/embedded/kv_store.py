"""The embedded engine's KV memory: numbered slots, each for one token, and how many of them fit."""

import torch
from torch import Tensor

from buffer.errors import ConfigError
from rollout.engines.embedded.scheduler import GPU_LIMITS
from rollout.model.devices import GB

USABLE = 0.9  # the part of a GPU's spare memory that is planned for. The rest goes to fragmentation
CPU_SLOTS = 32768
MOST_SLOTS = 2**21  # each one in use also takes about 300 bytes of the host's memory
SAMPLING_BYTES = 20  # for each request and each token of the vocabulary
ACTIVATION_BYTES = 64  # for each token of a pass and each unit of the hidden size


class KVStore:
    """Keys and values for each layer, as [slots, key heads, head size]."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store [new tokens, key heads, head size] at `slots`. Returns all of the layer's keys and values."""
        if layer not in self._layers:
            self._layers[layer] = (
                key.new_empty(self._slots, *key.shape[1:]),
                value.new_empty(self._slots, *value.shape[1:]),
            )
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


def workspace_bytes(hidden_size: int, vocabulary: int) -> int:
    """What an engine's passes and CUDA graphs need on a GPU, beside the weights and the KV."""
    passes = GPU_LIMITS.tokens * hidden_size * ACTIVATION_BYTES
    return passes + GPU_LIMITS.requests * vocabulary * SAMPLING_BYTES + GB // 4


def slots_that_fit(spare_bytes: float, slot_bytes: int, max_context: int) -> int:
    """The cache's size: at least one full context, and at most two for each request that a pass can take."""
    fit = int(spare_bytes // slot_bytes)
    if fit < max_context:
        raise ConfigError(
            f"The GPU has {max(spare_bytes, 0) / GB:.1f} GB left for the embedded engine's KV cache, and one episode "
            f"needs {max_context * slot_bytes / GB:.1f} GB. Raise engine.memory_share, lower "
            "generator.max_context_tokens, or give the engine a GPU of its own."
        )
    return max(max_context, min(fit, 2 * GPU_LIMITS.requests * max_context, MOST_SLOTS))


def spare_gpu_bytes(device: torch.device, share: float | None) -> float:
    """What this process may still allocate, within `share` of the GPU."""
    free, total = torch.cuda.mem_get_info(device)
    reserved, allocated = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    return USABLE * (min(free + reserved, (share or 1) * total) - allocated)
