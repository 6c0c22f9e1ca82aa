"""What a CUDA graph does, on a CPU: the same operators again, on the same memory, with no Python between them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    """Records the operators that run inside its `with` block."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, _types, args=(), options=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read back"
        result = operator(*args, **(options or {}))
        self._calls.append((operator, args, options or {}, result))
        return result

    def replay(self):
        for operator, args, options, recorded in self._calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(step):
    step()
    with Recording() as recording:
        output = step()

    def replay():
        recording.replay()
        return output

    return replay
