from copy import deepcopy
from pathlib import Path

import pytest
import torch

from rollout.model import cpu_linear


def test_training_through_onednn_gives_the_plain_gradients(monkeypatch):
    """It is chosen only on some processors, so the test says that this is one."""
    plain, rows = torch.nn.Linear(24, 40), torch.randn(2, 9, 24, requires_grad=True)
    if not cpu_linear._layers(plain):
        pytest.skip("oneDNN is used only on x86")
    monkeypatch.setattr(Path, "read_text", lambda _: "AuthenticAMD")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    cpu_linear.speed_up_training(fast := deepcopy(plain))
    assert "forward" in vars(fast)
    expected, found = (
        torch.autograd.grad(layer(rows).square().sum(), [rows, *layer.parameters()])
        for layer in (plain, fast)
    )
    torch.testing.assert_close(found, expected)
