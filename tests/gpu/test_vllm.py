"""vLLM's CUDA build on a real GPU. Tests on its CPU build share the bodies of these."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rollout.engines.vllm.api import lora_flags
from tests.rollout.engines.test_full_engines import NO_CACHE, NO_SEAT, SMALL_SERVER, assert_checks_go_first
from tests.rollout.engines.test_read_back import BFLOAT16_NOISE, KINDS_OF_VERSION, assert_versions_load
from tests.rollout.engines.test_vllm_sleep import assert_sleeps_and_wakes, driving
from tests.support import servers, simulated_gpu

pytestmark = pytest.mark.timeout(900)

CACHE_BYTES = 2**30


@pytest.fixture(scope="module")
def serve(model, tmp_path_factory):
    """Starts a server on the vLLM of this Python, or of SALTSTREAM_VLLM_PYTHON."""
    if simulated_gpu.is_active():
        pytest.skip("vLLM cannot run on the simulated GPU")
    has_cuda = "from vllm.platforms import current_platform; assert current_platform.is_cuda()"
    pythons = [python for python in (servers.VLLM_PYTHON, Path(sys.executable)) if python.exists()]
    pythons = [
        one for one in pythons if not subprocess.run([one, "-c", has_cuda], capture_output=True).returncode
    ]
    if not pythons:
        pytest.skip('needs a CUDA build of vLLM: pip install -c constraints-vllm.txt ".[vllm]"')
    started = []

    def serve(*flags):
        # The share only has to be free at the start, since the flags give the size of the cache.
        common = [
            "--dtype",
            "bfloat16",
            "--gpu-memory-utilization",
            0.2,
            "--kv-cache-memory-bytes",
            CACHE_BYTES,
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(servers, "VLLM_PYTHON", pythons[0])
            started.append(servers.VllmServer(model, tmp_path_factory.mktemp("vllm"), *common, *flags))
        return started[-1].ready()

    yield serve
    for server in started:
        server.stop()


@pytest.fixture(scope="module")
def roomy(serve):
    return serve("--enable-sleep-mode", *lora_flags(4))


@pytest.fixture(scope="module")
def small(serve):
    return serve(*SMALL_SERVER)


# The adapter is first, because a server that has loaded whole weights no longer has an adapter's base.
@pytest.mark.parametrize("kind", KINDS_OF_VERSION)
async def test_versions_load_and_are_read_back(roomy, model, tmp_path, kind):
    async with driving(roomy, []) as driver:
        await assert_versions_load(driver.engine, driver.run_id, model, tmp_path, kind)


async def test_sleep_gives_the_caches_memory_back(roomy, versions):
    def memory_is_back():
        assert torch.cuda.mem_get_info()[0] - free_while_awake > 0.9 * CACHE_BYTES

    async with driving(roomy, versions) as driver:
        await driver.sync(0)
        free_while_awake = torch.cuda.mem_get_info()[0]
        await assert_sleeps_and_wakes(driver, 1, memory_is_back, BFLOAT16_NOISE)


@pytest.mark.parametrize("lengths", [NO_SEAT, NO_CACHE], ids=["no seat", "no cache"])
async def test_checks_are_answered_first_on_a_full_engine(small, versions, lengths):
    async with driving(small, versions) as driver:
        await driver.sync(0)
        await assert_checks_go_first(driver.engine, versions[0], lengths, BFLOAT16_NOISE)
