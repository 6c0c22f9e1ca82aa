"""Every test in this folder needs a GPU, which may be the simulated one. `make test-gpu` runs them."""

import gc

import pytest
import torch

from tests.support import simulated_gpu


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="package", autouse=True)
def gpu():
    """A missing GPU is a failure, never a skip."""
    assert torch.cuda.is_available(), "run `python -m tests.support.simulated_gpu -m pytest -m gpu ...`"


@pytest.fixture(autouse=True)
def whole_card(gpu):
    """An earlier test may have left garbage on the card, or limited this process to a part of it."""
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def simulated():
    """For a test that counts waits, or that changes the card."""
    if not simulated_gpu.is_active():
        pytest.skip("needs the simulated GPU")
