"""The vLLM client and our server routes, against failures that a real server cannot be made to have."""

import asyncio
import json
import math
from types import SimpleNamespace

import anyio
import msgspec
import pytest
from aiohttp import web

from buffer.errors import ConfigError
from rollout.engines.base import Request, Update
from rollout.engines.vllm.api import CONTROL, Refusal, ServerUser, SyncCall
from rollout.engines.vllm.client import GENERATE, VllmEngine, check_url, preflight
from rollout.engines.vllm.control import Control
from rollout.errors import EngineUnavailable
from rollout.salt import WeightVersion
from rollout.worker import raise_open_file_limit

CALLER = ServerUser("run", "run", "w", 5)
REQUEST = Request(tokens=[1], max_tokens=1)


def answer(logprob=-1.0):
    spans = [{"version": "run:a:0", "start": 0, "end": 1}]
    choice = {"finish_reason": "stop", "token_ids": [7], "logprobs": {"content": [{"logprob": logprob}]}}
    return web.json_response({"choices": [choice | {"weight_versions": spans}], "usage": {}})


@pytest.fixture
async def mock(unused_tcp_port):
    """An engine whose server is started later, with the given handlers."""
    url, runners = f"http://127.0.0.1:{unused_tcp_port}", []

    async def serve(handlers):
        app = web.Application()
        app.add_routes(web.post(path, handler) for path, handler in handlers.items())
        runners.append(web.AppRunner(app, shutdown_timeout=0.1))
        await runners[0].setup()
        await web.TCPSite(runners[0], "127.0.0.1", unused_tcp_port, backlog=2048).start()

    engine = VllmEngine(url, CALLER)
    yield SimpleNamespace(url=url, serve=serve, engine=engine)
    await engine.close()
    for runner in runners:
        await runner.cleanup()


async def test_refused_connections_and_503s_are_retried(mock):
    replies = [web.Response(status=503), web.Response(status=503), answer()]

    async def generate(_):
        return replies.pop(0)

    waiting = asyncio.ensure_future(mock.engine.generate(REQUEST))
    await anyio.sleep(0.2)
    await mock.serve({GENERATE: generate})
    assert (await waiting).tokens == [7] and not replies


async def test_a_lasting_outage_is_the_engines_fault(mock):
    engine = VllmEngine(mock.url, ServerUser("run", "run", "w", 0.1))
    with pytest.raises(EngineUnavailable, match="Cannot reach vLLM"):
        await engine.generate(REQUEST)
    await engine.close()


async def test_every_sampling_field_is_sent_and_no_salt_means_no_field(mock):
    bodies = []

    async def generate(request):
        bodies.append(await request.json())
        return answer(-9999.0)

    await mock.serve({GENERATE: generate})
    assert math.isnan((await mock.engine.generate(REQUEST)).logprobs[0])
    await mock.engine.generate(Request(tokens=[1], max_tokens=1, salt="s"))
    assert "cache_salt" not in bodies[0] and bodies[1]["cache_salt"] == "s"
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert neutral.items() <= bodies[0]["sampling_params"].items()


async def test_a_sync_does_not_queue_behind_a_thousand_open_requests(mock):
    raise_open_file_limit()
    held, resumed = [], asyncio.Event()

    async def generate(request):
        held.append(request)
        await resumed.wait()
        return answer()

    async def sync(_):
        resumed.set()
        return web.json_response({"label": str(len(held))})

    await mock.serve({GENERATE: generate, f"{CONTROL}/sync": sync})
    requests = asyncio.gather(*(mock.engine.generate(REQUEST) for _ in range(1000)))
    with anyio.fail_after(30):
        while len(held) < 1000:
            await anyio.sleep(0.01)
        assert (await mock.engine.sync(Update(WeightVersion("run", "a", 1), "path"))).label == "1000"
        assert len(await requests) == 1000


async def test_a_server_without_our_routes_is_told_how_to_start(mock):
    await mock.serve({})
    with pytest.raises(ConfigError, match="python -m rollout.vllm_server"):
        await preflight(mock.url, 0)


async def test_a_server_with_raw_logprobs_is_told_which_flag_it_needs(mock):
    async def status(_):
        return web.json_response(json.loads(msgspec.json.encode(await control(Core()).status(CALLER))))

    await mock.serve({f"{CONTROL}/status": status})
    with pytest.raises(ConfigError, match="needs --logprobs-mode processed_logprobs"):
        await preflight(mock.url, 0)


@pytest.mark.parametrize("url", ["localhost:8000", "http://u:secret@h", "http://h:port"])
def test_a_bad_url_is_refused_without_echoing_credentials(url):
    with pytest.raises(ConfigError) as caught:
        check_url(url)
    assert "secret" not in str(caught.value)


class Core:
    """Stands in for vLLM's engine client, and fails at the step named."""

    model_config = SimpleNamespace(dtype="torch.float32", max_model_len=99, logprobs_mode="raw_logprobs")

    def __init__(self, fails=None):
        self.fails, self.label, self.paused, self.steps = fails, "default", False, []

    async def get_weight_version(self):
        return self.label

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, mode, clear_cache):
        self.steps.append(f"pause {mode} {clear_cache}")
        self.paused = True

    async def collective_rpc(self, method, args):
        await asyncio.sleep(0.05)
        self.steps.append(method)
        return ["out of memory" if method == self.fails else None]

    async def reset_prefix_cache(self, reset_running_requests, reset_connector):
        self.steps.append("flush")
        return reset_running_requests and self.fails != "flush"

    async def update_weight_version(self, label):
        self.steps.append(label)
        self.label = label

    async def resume_generation(self):
        self.steps.append("resume")
        self.paused = False


def control(core):
    flags = SimpleNamespace(
        enable_scale_out=True, enable_prompt_tokens_details=True, worker_extension_cls="x"
    )
    return Control(core, flags, lambda: 0)


SYNC = SyncCall(CALLER, Update(WeightVersion("run", "a", 1), "path"))


async def test_a_sync_is_one_pause_and_ends_even_if_its_caller_dies():
    core = Core()
    server = control(core)
    call = asyncio.ensure_future(server.sync(SYNC))
    while not core.paused:
        await anyio.sleep(0.001)
    call.cancel()
    status = (await server.status(CALLER)).status
    assert (status.label, status.paused) == ("run:a:1", False)
    assert core.steps[1:] == ["pause keep False", "broken", "saltstream_load", "flush", "run:a:1", "resume"]


@pytest.mark.parametrize("step", ["saltstream_load", "flush"])
async def test_a_failure_after_the_pause_announces_no_version_and_resumes(step):
    core = Core(fails=step)
    assert (await control(core).sync(SYNC)).refused == "failed"
    assert WeightVersion.parse(core.label) is None and not core.paused


async def test_another_run_may_load_only_once_the_first_has_gone_quiet():
    server = control(Core())
    await server.status(ServerUser("other", "other", "w", 0.1))
    assert isinstance(await server.sync(SYNC), Refusal)
    await anyio.sleep(0.15)
    assert (await server.sync(SYNC)).flushed
