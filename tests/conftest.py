import gc
import os
import signal
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

import tests.support.reference_kernels  # noqa: F401
from rollout.tasks import outages
from tests.support import tiny, tiny_vision
from tests.support.fork_server import ForkServer
from tests.support.servers import Process, RedisServer, VllmServer, child_environment

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and processes share the cores
torch.set_num_threads(1)
# vLLM then runs the model in its engine's process, as it does on one GPU, and starts one process fewer.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# Or each process that a test starts would compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The same goes for SIGHUP under `nohup`. A handler that does nothing is not passed on to a new program.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


outages.FIRST_PAUSE = 0.01  # many tests have tasks that fail on purpose

LOAD_A_MODEL = {
    "trainer.main",
    "trainer.evaluate",
    "trainer.play",
    "rollout.worker",
    "tests.system.failures.mid_patch",
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting the tests imports every library. The garbage collector would go through them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all the tests of a file, or of the shared vLLM server, so that a fixture is built once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            file = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group("vllm" if "vllm" in item.fixturenames else file))
    # The longest tests go first. Otherwise one process would still be running them when the others have finished.
    items.sort(key=lambda item: [not item.get_closest_marker(mark) for mark in ("vllm", "services")])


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
def vision_model(tmp_path_factory):
    """Gives the folder of a tiny vision-language model of a family."""
    return cache(lambda family="idefics3": tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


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


@pytest.fixture(
    params=["embedded", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.xdist_group("vllm")])]
)
def server(request):
    """Runs a test on both engines. None stands for the embedded one."""
    return request.getfixturevalue("vllm") if request.param == "vllm" else None


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    server = ForkServer(tmp_path_factory.mktemp("forks"), child_environment())
    yield server
    server.stop()


@pytest.fixture
def start(request, tmp_path, fork_server):
    """Starts `python -m ...` in the test's folder, and kills whatever is left at the end.

    In the long tests, a command that loads a model is forked with its libraries already imported, unless `cold` is
    true. The tests of `make test` start every command from nothing, as a user does.
    """
    is_long = any(map(request.node.get_closest_marker, ("slow", "services", "vllm")))
    started = []

    def start(module, *arguments, cold=False, **environment):
        log = tmp_path / f"{module}-{len(started)}.log"
        forks = fork_server if is_long and module in LOAD_A_MODEL and not cold else None
        started.append(Process.module(module, *arguments, log=log, fork_server=forks, **environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
