"""What a CUDA graph does, on a CPU: the same operators again, on the same memory, with no Python between them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), options=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read back"
        self.calls.append((operator, args, options or {}, operator(*args, **(options or {}))))
        return self.calls[-1][-1]


def capture(step):
    step()
    with _Recorder() as recorder:
        output = step()

    def replay():
        for operator, args, options, recorded in recorder.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return output

    return replay
