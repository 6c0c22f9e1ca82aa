"""The simulated GPU catches the mistakes that it is there to catch."""

import os
import subprocess
import sys
import threading

import pytest
import torch

from tests.support import simulated_gpu

pytestmark = pytest.mark.usefixtures("simulated")

MB = 2**20


@pytest.fixture
def x(simulated):
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.nn.Linear(4, 4)(x),
        lambda x: torch.ones(4)[x.long()],
    ],
    ids=["sum", "list", "weights", "index"],
)
def test_a_mix_of_devices_is_refused(x, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(x)


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("item", lambda x: x[0].item()),
        ("to host", lambda x: x.tolist()),
        ("to host", lambda x: torch.empty(4, pin_memory=True).copy_(x)),
        ("to host", lambda x: torch.empty(4).copy_(x, non_blocking=True)),
        ("to device", lambda x: torch.ones(4).cuda()),
        ("nonzero", lambda x: x.nonzero()),
        ("mask", lambda x: x[x > 1]),
        ("cpu index", lambda x: x[torch.tensor([1, 2])]),
        ("repeat_interleave", lambda x: x.repeat_interleave(x.long())),
        ("synchronize", lambda x: torch.cuda.current_stream().record_event().synchronize()),
    ],
)
def test_a_wait_is_seen_with_its_kind_and_line(x, kind, action):
    with simulated_gpu.waits() as seen:
        action(x)
    line = f"tests/gpu/test_simulator.py:{action.__code__.co_firstlineno}"
    assert seen == [simulated_gpu.Wait(kind, torch.cuda.default_stream(), line, "MainThread")]


def test_work_that_is_only_queued_is_no_wait(x):
    pinned = torch.empty(2, dtype=torch.long, pin_memory=True)
    with simulated_gpu.waits() as seen:
        places = torch.nonzero_static(x * torch.tensor(2.0) > 5, size=2)[:, 0]
        pinned.copy_(places, non_blocking=True)
        again = pinned.to("cuda", non_blocking=True).to("cpu", non_blocking=True)
        x[x > 2] = 0
    assert seen == [] and pinned.tolist() == again.tolist() == [3, -1] and x.tolist() == [0, 1, 2, 0]


def test_each_thread_has_its_own_current_stream(x):
    side, other = torch.cuda.Stream(), threading.Thread(target=x.tolist, name="other")
    with simulated_gpu.waits() as seen:
        with torch.cuda.stream(side):
            other.start()
            other.join()
            x.tolist()
        x.tolist()
    usual = torch.cuda.default_stream()
    expected = [("other", usual), ("MainThread", side), ("MainThread", usual)]
    assert side != usual and [(wait.thread, wait.stream) for wait in seen] == expected


def test_a_backward_pass_waits_on_the_stream_of_its_forward_pass(x):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        total = x.requires_grad_()[x > 1].sum()
    with simulated_gpu.waits() as seen:
        total.backward()
    assert [(wait.kind, wait.stream) for wait in seen] == [("mask", side)]


def test_a_wait_is_an_error_in_a_graph_and_in_debug_mode(x):
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.cpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_memory_is_counted_once_for_as_long_as_any_view_lives():
    before, (free, total) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
    torch.cuda.reset_peak_memory_stats()
    view = (torch.ones(MB, dtype=torch.uint8, device="cuda") + 1)[:10].add_(1)
    assert torch.cuda.memory_allocated() == before + MB
    assert torch.cuda.max_memory_allocated() == before + 2 * MB
    assert torch.cuda.mem_get_info() == (free - MB, total)
    kept = view.cpu()
    del view
    assert torch.cuda.memory_allocated() == before and kept.tolist() == [3] * 10


@pytest.mark.parametrize("limit", ["the fraction", "other programs"])
def test_memory_runs_out_and_can_then_be_freed(monkeypatch, limit):
    monkeypatch.setenv("SIMULATED_GPU_GB", "1")
    share = (torch.cuda.memory_allocated() + 3 * MB) / 2**30
    if limit == "the fraction":
        torch.cuda.set_per_process_memory_fraction(share)
    else:
        monkeypatch.setenv("SIMULATED_GPU_TAKEN_GB", str(1 - share))
    first = torch.zeros(2 * MB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        first + 1
    del first
    assert torch.ones(2 * MB, dtype=torch.uint8, device="cuda").all()


def test_a_child_sees_the_described_cards_and_loads_torch_only_when_it_asks():
    script = """
import sys, rollout.worker
print("torch" in sys.modules)
import torch
print(torch.ones(1, device="cuda").device, torch.cuda.device_count(), torch.cuda.get_device_capability())
print(torch.cuda.mem_get_info(1)[1] / 2**30, torch.cuda.device_memory_used(1) / 2**30)
"""
    described = {"COUNT": "4", "GB": "16", "CAPABILITY": "7.5", "TAKEN_GB": "0,0,0,5"}
    environment = {f"SIMULATED_GPU_{name}": value for name, value in described.items()}
    environment |= {"CUDA_VISIBLE_DEVICES": "1,3"}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True)
    assert output.splitlines() == ["False", "cuda:0 2 (7, 5)", "16.0 5.0"]
