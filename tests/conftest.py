import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import tests.support.reference_kernels  # noqa: F401
from rollout.tasks import outages
from tests.support import tiny
from tests.support.servers import Process, RedisServer, VllmServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and processes share the cores
torch.set_num_threads(1)
# Or each process that a test starts would compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


outages.FIRST_PAUSE = 0.01  # many tests have tasks that fail on purpose


def pytest_collection_finish():
    gc.freeze()  # every library is loaded by now, and each full collection would go through them all


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its generation_config.json asks for truncated sampling, which must never be used."""
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder)
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": 2, "top_k": 3, "top_p": 0.5, "temperature": 0.3, "repetition_penalty": 1.5}'
    )
    return str(folder)


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    """Folders of three versions of the tiny model."""
    folder = tmp_path_factory.mktemp("versions")
    first = tiny.save_model(folder / "0")
    return [first, *(tiny.save_changed(first, folder / str(seed), seed) for seed in (1, 2))]


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def vllm(model, tmp_path_factory):
    server = VllmServer(model, tmp_path_factory.mktemp("vllm"))
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request):
    """Runs a test on both engines. None stands for the embedded one."""
    return request.getfixturevalue("vllm") if request.param == "vllm" else None


@pytest.fixture
def start(tmp_path):
    """Starts `python -m ...` in the test's folder, and kills whatever is left at the end."""
    started = []

    def start(module, *arguments, **environment):
        log = tmp_path / f"{module}-{len(started)}.log"
        started.append(Process.module(module, *arguments, log=log, **environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
