"""The vLLM client and our server routes, against failures that a real server cannot be made to have."""

import asyncio
import json
import math
import threading
from types import SimpleNamespace

import anyio
import msgspec
import pytest
from aiohttp import web

from buffer.errors import ConfigError
from rollout.engines.base import Request, Update
from rollout.engines.vllm.api import CONTROL, Refusal, ServerStatus, ServerUser, SyncCall
from rollout.engines.vllm.client import GENERATE, VllmEngine, preflight
from rollout.engines.vllm.control import Control
from rollout.engines.vllm.http import check_url
from rollout.errors import EngineUnavailable
from rollout.model.weights import store
from rollout.model.weights.files import write_manifest
from rollout.salt import WeightVersion
from rollout.worker import raise_open_file_limit

CALLER = ServerUser("run", "run", "w", 5)
REQUEST = Request(tokens=[1], max_tokens=1)


def answer(logprob=-1.0, **more):
    spans = [{"version": "run:a:0", "start": 0, "end": 1}]
    choice = {
        "finish_reason": "stop",
        "token_ids": [7],
        "logprobs": {"content": [{"logprob": logprob} | more]},
    }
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


async def test_top_k_needs_room_for_logprobs_and_is_normalised_over_those_that_came(mock):
    """The reply lists only half of the probability, as it would if too many tokens tied."""
    server = ServerStatus(
        (await control(Core()).status(CALLER)).status, [], max_logprobs=40, vocabulary=99, urgent_first=True
    )

    async def status(_):
        return web.Response(body=msgspec.json.encode(server))

    async def generate(request):
        assert (await request.json())["sampling_params"]["logprobs"] == 34
        listed = [{"token_id": 3, "logprob": math.log(0.4)}, {"token_id": 4, "logprob": -9999.0}]
        return answer(math.log(0.1), top_logprobs=listed)

    await mock.serve({GENERATE: generate, f"{CONTROL}/status": status})
    reply = await mock.engine.generate(Request(tokens=[1], max_tokens=1, top_k=2))
    assert (reply.kept, reply.logprobs) == ([[3, 7]], pytest.approx([math.log(0.2)]))
    with pytest.raises(ConfigError, match="needs --max-logprobs 99"):
        await preflight(mock.url, 0, top_k=512)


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
        assert (await mock.engine.sync(Update(WeightVersion("run", "a", 1), "path"))).version == "1000"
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


async def test_a_server_that_would_make_checks_wait_is_used_with_a_warning(mock):
    async def status(_):
        server = await control(Core()).status(CALLER)
        return web.Response(body=msgspec.json.encode(msgspec.structs.replace(server, missing_flags=[])))

    await mock.serve({f"{CONTROL}/status": status})
    assert "no --scheduling-policy or --scheduler-cls" in (await mock.engine.status()).warning


async def test_a_server_of_an_earlier_release_is_told_how_to_start(mock):
    async def status(_):
        known = {"id": "a", "label": "default", "dtype": "float32", "max_context": 99, "progress": 0}
        return web.json_response({"status": known, "missing_flags": [], "max_logprobs": 20, "vocabulary": 99})

    await mock.serve({f"{CONTROL}/status": status})
    with pytest.raises(ConfigError, match="this release of Saltstream.*python -m rollout.vllm_server"):
        await preflight(mock.url, 0)


@pytest.mark.parametrize("url", ["localhost:8000", "http://u:secret@h", "http://h:port"])
def test_a_bad_url_is_refused_without_echoing_credentials(url):
    with pytest.raises(ConfigError) as caught:
        check_url(url)
    assert "secret" not in str(caught.value)


class Core:
    """Stands in for vLLM's engine client, with two data-parallel ranks. The second fails at the step named."""

    model_config = SimpleNamespace(
        dtype="torch.float32",
        max_model_len=99,
        logprobs_mode="raw_logprobs",
        max_logprobs=20,
        get_vocab_size=lambda: 99,
        enable_sleep_mode=True,
    )
    vllm_config = SimpleNamespace(
        cache_config=SimpleNamespace(block_size=16, enable_prefix_caching=True),
        scheduler_config=SimpleNamespace(policy="fcfs", scheduler_cls=None),
        device_config=SimpleNamespace(device_type="cuda"),
    )

    def __init__(self, fails=None):
        self.fails, self.version, self.paused, self.steps = fails, "default", False, []
        self.engine_core = self

    async def sleep(self, level, mode):
        self.steps.append("sleep")
        self.paused = True
        if self.fails == "sleep":
            raise MemoryError("no room on the host")

    async def wake_up(self):
        if self.fails == "wake":
            raise MemoryError("no room on the GPU")
        self.steps.append("wake")
        self.paused = False

    async def get_weight_version(self):
        return self.version

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, mode, clear_cache):
        self.steps.append(f"pause {mode} {clear_cache}")
        self.paused = True

    async def call_utility_all_async(self, _utility, _method, _timeout, args, _kwargs):
        await asyncio.sleep(0.02)
        self.steps.append(step := args[0])
        sound = {"result": {"is_prepared": True, "read_back": []}.get(step)}
        failed = {"refusal": {"refused": "failed", "message": "out of memory"}}
        wrong = {"result": ["lm_head.weight differs"]} if step == "read_back" else failed
        return [[sound], [wrong if step == self.fails else sound]]

    async def reset_encoder_cache(self):
        pass

    async def reset_prefix_cache(self, reset_running_requests, reset_connector):
        self.steps.append("flush")
        return reset_running_requests and self.fails != "flush"

    async def update_weight_version(self, version):
        self.steps.append(version)
        self.version = version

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
    assert (status.version, status.paused) == ("default", False)  # so other workers see nothing to repair
    await server.leave(CALLER)
    assert (await server.status(CALLER)).status.version == "run:a:1"
    assert core.steps[2:] == ["pause keep False", "broken", "load", "read_back", "flush", "run:a:1", "resume"]


@pytest.mark.parametrize(
    ("step", "message"),
    [("load", "out of memory (rank 1)"), ("read_back", "differs on rank 1"), ("flush", "not flushed")],
)
async def test_after_a_failure_on_any_rank_the_server_stays_paused_until_a_sync_succeeds(step, message):
    server = control(core := Core(fails=step))
    assert message in (await server.sync(SYNC)).message
    status = (await server.status(CALLER)).status
    assert WeightVersion.parse(status.version) is None and status.paused and "resume" not in core.steps
    core.fails = None
    assert (await server.sync(SYNC)).proved and not core.paused


async def test_a_gpu_server_without_sleep_mode_does_not_claim_to_have_slept(monkeypatch):
    monkeypatch.setattr(Core.model_config, "enable_sleep_mode", False)
    assert "--enable-sleep-mode" in (await control(core := Core()).sleep(CALLER)).message
    assert not core.steps


async def test_a_server_left_paused_does_not_sleep_since_waking_would_resume_it():
    server = control(core := Core(fails="read_back"))
    await server.sync(SYNC)
    assert "was left paused" in (await server.sleep(CALLER)).message and "sleep" not in core.steps


@pytest.mark.parametrize(("step", "message"), [("sleep", "on the host"), ("wake", "on the GPU")])
async def test_after_a_failure_to_sleep_or_to_wake_the_next_sync_wakes_the_server(step, message):
    server = control(core := Core(fails=step))
    refusal = await server.sleep(CALLER) or await server.sync(SYNC)
    status = (await server.status(CALLER)).status
    assert message in refusal.message and status.paused and not status.asleep
    core.fails = None
    assert (await server.sync(SYNC)).proved and core.steps[:2] == ["sleep", "wake"] and not core.paused


async def test_status_answers_during_a_download_and_counts_it_as_progress(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    write_manifest(tmp_path)
    done = threading.Event()

    def slowly(url, file, on_progress, download=store.download):
        while not done.wait(0.005):
            on_progress()
        download(url, file, on_progress)

    monkeypatch.setattr(store, "download", slowly)
    server, caller = control(Core()), ServerUser("run", "run", "w", 0.01)
    call = asyncio.ensure_future(
        server.sync(SyncCall(caller, Update(SYNC.update.version, f"file://{tmp_path}")))
    )
    try:
        with anyio.fail_after(20):
            while (await server.status(caller)).status.progress < 20:
                await anyio.sleep(0.01)
        await anyio.sleep(0.02)
        assert (await server.status(ServerUser("other", "other", "w", 5))).refused == "taken"
    finally:
        done.set()
    assert (await call).version == "run:a:1"


async def test_another_run_may_load_only_once_the_first_has_gone_quiet():
    server = control(Core())
    await server.status(ServerUser("other", "other", "w", 0.1))
    assert isinstance(await server.sync(SYNC), Refusal)
    await anyio.sleep(0.15)
    assert (await server.sync(SYNC)).flushed
