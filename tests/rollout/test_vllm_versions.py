"""Checks what our code uses of vLLM against the source of each version that we allow.

Only one version has a CPU build to run, and that build never reaches the GPU's worker. So the uses are read from our
own source, and looked up in theirs. This shows that names and arguments fit, and not that they behave the same.
"""

import ast
import re

import pytest

from rollout import vllm_server
from rollout.engines.base import Request
from rollout.engines.vllm import client, control
from rollout.engines.vllm.api import ServerUser
from tests.support import vllm_source
from tests.support.servers import ROOT
from tests.support.vllm_source import FUNCTIONS, mismatch

pytestmark = [pytest.mark.services, pytest.mark.timeout(900)]

CONFIG, MODEL_CONFIG = "config.VllmConfig", "config.ModelConfig"
SCHEDULER, SCHEDULER_CONFIG = "v1.core.sched.scheduler.Scheduler", "config.SchedulerConfig"
WORKER, REQUEST = "v1.worker.gpu_worker.Worker", "v1.request.Request"
OLD_RUNNER = "v1.worker.gpu_model_runner.GPUModelRunner"  # CPUs use it, and so do some models on GPUs
RUNNERS = f"{OLD_RUNNER} v1.worker.gpu.model_runner.GPUModelRunner"
MODEL = "model_executor.models.qwen3.Qwen3ForCausalLM"
LORA_MANAGER = "lora.model_manager.LRUCacheLoRAModelManager"
LOGPROBS = "v1.engine.logprobs.LogprobsProcessor"
PROTOCOL = "entrypoints.scale_out.token_in_token_out.protocol"

# In each of our files, the expressions that hold one of vLLM's objects, with the classes that the object can have.
# Every attribute that we take from such an expression is checked, and every call. List each new expression here.
OBJECTS = {
    "adapter.py": {
        "worker": WORKER,
        "worker.model_runner": RUNNERS,
        "worker.vllm_config": CONFIG,
        "worker.vllm_config.parallel_config": "config.ParallelConfig",
        "loader": "lora.worker_manager.LRUCacheWorkerLoRAManager",
        "manager": LORA_MANAGER,
        "self._manager": LORA_MANAGER,
        "adapter": "lora.lora_model.LoRAModel",
        "lora": "lora.lora_weights.LoRALayerWeights",
        "mapper": "model_executor.models.utils.WeightsMapper",
        "model": "model_executor.models.qwen3_5.Qwen3_5ForConditionalGeneration",
        "module": "lora.layers.LogitsProcessorWithLoRA",
    },
    "control.py": {
        "self._engine": "v1.engine.async_llm.AsyncLLM",
        "self._engine.vllm_config": CONFIG,
        "self._engine.vllm_config.device_config": "config.DeviceConfig",
        "self._engine.model_config": MODEL_CONFIG,
        "model": MODEL_CONFIG,
        "cache": "config.CacheConfig",
        "scheduling": SCHEDULER_CONFIG,
        "core": "v1.engine.core_client.AsyncMPClient",
        "app.state.openai_serving_models": "entrypoints.openai.models.serving.OpenAIServingModels",
    },
    "cpu_seeds.py": {"runner": OLD_RUNNER, "batch": "v1.worker.gpu_input_batch.InputBatch"},
    "extension.py": {
        "worker": WORKER,
        "self._worker": WORKER,
        "worker.model_runner": RUNNERS,
        "served": CONFIG,
        "served.lora_config": "config.LoRAConfig",
        "served.model_config": MODEL_CONFIG,
    },
    "scheduler.py": {
        "self": SCHEDULER,
        "super()": f"{SCHEDULER} v1.core.sched.async_scheduler.AsyncScheduler",
        "self.waiting": "v1.core.sched.request_queue.PriorityRequestQueue",
        "self.waiting.peek_request()": REQUEST,
        "request": REQUEST,
        "PauseState": "v1.core.sched.interface.PauseState",
        "vllm_config": CONFIG,
        "vllm_config.scheduler_config": SCHEDULER_CONFIG,
    },
    "top_logprobs.py": {
        "LogprobsProcessor": LOGPROBS,
        "output": "v1.engine.EngineCoreOutput",
        "top": "v1.outputs.LogprobsLists",
    },
    "weights.py": {
        "self._model": MODEL,
        "self._config": CONFIG,
        "self._config.model_config": MODEL_CONFIG,
        "get_layerwise_info(layer)": "model_executor.model_loader.reload.types.LayerReloadingInfo",
        "layer": "model_executor.layers.linear.LinearBase",
        "layer.quant_method": "model_executor.layers.linear.UnquantizedLinearMethod",
        "attention": "model_executor.layers.attention.Attention model_executor.layers.attention.MLAAttention",
    },
}

# Attributes that we add to vLLM's objects, or that only a method for experts has.
NOT_THEIRS = {"_passed_over", "_in_the_way", "moe_kernel"}

# Text that we rely on, and that is neither an attribute nor a call of a known class.
TEXTS = [
    f'"{client.GENERATE}"',
    *(f'"{metric}"' for metric in control._PROGRESS),
    *(f"state.{name} = " for name in ("engine_client", "args", "openai_serving_models")),
    "class LogitsProcessorWithLoRA(",
    "self.lora_a_stacked = ",
    "self.punica_wrapper.add_lora_logits(",
    '"processed_logprobs"',
    "    if HAS_TRITON:\n        return apply_top_k_top_p_triton(",
    "return apply_top_k_top_p_pytorch(logits, k, p, ",
]

# What vLLM calls once it has loaded weights. `ModelWeights._pack_all` stands in for these steps after each sync, so
# a new one must be added there, or be shown not to matter, before it is added here.
AFTER_LOADING = {
    *("process_weights_after_loading", "is_deferred_attention_layer", "update_param_tp_status"),
    *("maybe_retie_word_embeddings", "is_weights_pre_processed", "set_torchao_reload_attrs"),
    *("device_loading_context", "online_quantization_timing_context", "release_device_memory_under_pressure"),
    *("named_modules", "getattr", "hasattr", "isinstance", "type", "nullcontext", "RuntimeError"),
}


def ours():
    return {path.name: ast.parse(path.read_text()) for path in (ROOT / "rollout/engines/vllm").glob("*.py")}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def calls_in(tree):
    """Each call, by the node of what it calls."""
    return {call.func: call for call in nodes(tree, ast.Call)}


def strings_in(tree):
    return {node.value for node in nodes(tree, ast.Constant) if isinstance(node.value, str)}


def wrong_imports(source):
    if not source.module(vllm_server.ENTRY):
        yield f"{vllm_server.ENTRY} is missing"
    for file, tree in ours().items():
        imports = [node for node in nodes(tree, ast.ImportFrom) if node.module.startswith("vllm.")]
        for module, name in [(node.module, alias.name) for node in imports for alias in node.names]:
            if source.module(f"{module}.{name}"):
                continue
            if not (found := source.find(f"{module}.{name}")):
                yield f"{file}: {module} has no {name}"
                continue
            for call in nodes(tree, ast.Call) if isinstance(found[1], FUNCTIONS) else ():
                if ast.unparse(call.func) == name and (why := mismatch(call, found[1], method=False)):
                    yield f"{file}: {name}: {why}"


def wrong_attributes(source):
    for file, tree in ours().items():
        objects, calls = OBJECTS.get(file, {}), calls_in(tree)
        uses = [(ast.unparse(node.value), node) for node in nodes(tree, ast.Attribute)]
        for unused in objects.keys() - {expression for expression, _ in uses}:
            yield f"{file} no longer uses {unused}, so bring OBJECTS up to date"
        for expression, node in uses:
            for cls in objects.get(expression, "").split() if node.attr not in NOT_THEIRS else ():
                member = source.member(f"vllm.{cls}", node.attr)
                if not member:
                    yield f"{file}: {cls} has no {node.attr}"
                elif (
                    node in calls
                    and member is not True
                    and (why := mismatch(calls[node], member, method=True))
                ):
                    yield f"{file}: {cls}.{node.attr}: {why}"


def wrong_texts(source):
    """With getattr and hasattr, a name that vLLM has changed would raise no error, so those are looked for too."""
    lookups = [call for tree in ours().values() for call in nodes(tree, ast.Call)]
    names = [call.args[1] for call in lookups if ast.unparse(call.func) in ("getattr", "hasattr")]
    for text in [*TEXTS, *(f".{name.value}" for name in names if isinstance(name, ast.Constant))]:
        if not source.mentions(text):
            yield f"{text} is nowhere in the source"


def wrong_signatures(source):
    """These are the functions that we replace, or that get our arguments through another function."""
    expected = {
        (SCHEDULER, "schedule"): ["self", "throttle_prefills"],
        (LOGPROBS, "update_from_output"): ["self", "output"],
        ("v1.engine.core.EngineCore", "collective_rpc"): ["self", "method", "timeout", "args", "kwargs"],
        ("v1.engine.async_llm.AsyncLLM", "collective_rpc"): ["self", "method", "timeout", "args", "kwargs"],
        ("model_executor.layers.linear.UnquantizedLinearMethod", "apply"): ["self", "layer", "x", "bias"],
    } | {
        (runner, "reload_weights"): ["self", "weights_iterator", "weights_path", "is_checkpoint_format"]
        for runner in RUNNERS.split()
    }
    for (cls, name), parameters in expected.items():
        method = source.member(f"vllm.{cls}", name)
        if not method or [one.arg for one in method.args.args] != parameters:
            yield f"{cls}.{name} does not take {parameters}"
    fields = nodes(source.find("vllm.lora.request.LoRARequest")[1], ast.AnnAssign)
    if [field.target.id for field in fields[:3]] != ["lora_name", "lora_int_id", "lora_path"]:
        yield "LoRARequest does not begin with a name, an id and a path"


def wrong_steps_after_loading(source):
    _, function = source.find("vllm.model_executor.model_loader.utils.process_weights_after_loading")
    for name in {ast.unparse(called).rpartition(".")[2] for called in calls_in(function)} - AFTER_LOADING:
        yield f"after loading weights, vLLM also calls {name}"


def wrong_flags_and_variables(source):
    # A flag is added by its name, or made from a field of the HTTP server's arguments.
    http = source.module(source.find(f"{vllm_server.ENTRY}.make_arg_parser")[0])
    flags = strings_in(source.module("vllm.engine.arg_utils")) | strings_in(http)
    flags |= {f"--{ast.unparse(field.target).replace('_', '-')}" for field in nodes(http, ast.AnnAssign)}
    # We only recognise these in the user's flags, and never pass them ourselves.
    flags |= {alias for alias, flag in vllm_server._OTHER_NAMES.items() if flag in flags}
    variables = strings_in(source.module("vllm.envs"))
    for file in ("rollout/vllm_server.py", "rollout/engines/vllm/api.py", "trainer/launch/vllm_servers.py"):
        for word in strings_in(ast.parse((ROOT / file).read_text())) - {"--help", "--version"}:
            name = word.replace("--no-", "--")  # argparse makes the negation of a switch
            if re.fullmatch(r"--[a-z-]+[a-z]|VLLM_[A-Z_]+", word) and {word, name}.isdisjoint(
                flags | variables
            ):
                yield f"{file}: {word} is unknown"
    for node in nodes(ours()["control.py"], ast.Attribute):
        if ast.unparse(node.value) == "self._args" and f"--{node.attr.replace('_', '-')}" not in flags:
            yield f"control.py: no flag sets {node.attr}"


def wrong_fields(source, body):
    """vLLM ignores a field of a request that it does not know, and we would miss a field that a reply lacks."""
    fields = {
        f"{PROTOCOL}.GenerateRequest": body,
        "sampling_params.SamplingParams": body["sampling_params"],
        f"{PROTOCOL}.GenerateTokensResponse": client._Generated.__struct_fields__,
        f"{PROTOCOL}.GenerateTokensChoice": client._Choice.__struct_fields__,
        f"{PROTOCOL}.GenerateLogProbs": client._Logprobs.__struct_fields__,
        f"{PROTOCOL}.GenerateLogProbsContent": client._Sampled.__struct_fields__,
        f"{PROTOCOL}.GenerateLogProb": client._Candidate.__struct_fields__,
        f"{PROTOCOL}.WeightVersionSpan": client._Span.__struct_fields__,
        f"{PROTOCOL}.UsageInfo": client._Usage.__struct_fields__,
        "entrypoints.serve.engine.protocol.PromptTokenUsageInfo": client._Details.__struct_fields__,
    }
    for cls, names in fields.items():
        yield from (f"{cls} has no field {name}" for name in names if not source.member(f"vllm.{cls}", name))


@pytest.fixture
async def body():
    """The fullest request that our client sends."""

    class Echo(client.VllmEngine):
        async def _post(self, path, body, reply):
            return body

    engine = Echo("http://127.0.0.1", ServerUser("", "", "", 0))
    engine._adapter = "adapter"
    request = Request(tokens=[1], max_tokens=1, stop_strings=("a",), salt="s", urgent=True)
    yield await engine._generate(request, prompt_logprobs=0)
    await engine._http.close()


@pytest.fixture
def fetch(request):
    return lambda version: vllm_source.fetch(version, request.config.cache.mkdir("vllm-source"))


def faults_in(source, body):
    checks = [wrong_imports, wrong_attributes, wrong_texts, wrong_signatures]
    checks += [wrong_steps_after_loading, wrong_flags_and_variables]
    return sorted({fault for check in checks for fault in check(source)} | {*wrong_fields(source, body)})


@pytest.mark.parametrize("version", vllm_server.VERSIONS)
def test_an_allowed_version_has_all_that_we_use(fetch, body, version):
    assert faults_in(fetch(version), body) == []


def test_the_check_finds_why_0_34_cannot_load_our_weights(fetch, body):
    faults = "\n".join(faults_in(fetch("0.34.0"), body))
    assert "Attention.process_weights_after_loading: too many positional arguments" in faults
    assert "vLLM also calls finalize_model_weights" in faults


def test_the_check_finds_a_change_to_each_kind_of_name(fetch, body):
    names = ["restore_layer_refs", "pin_lora", "drop_stale_output", "throttle_prefills", "cpu_linear"]
    names += ["--scheduler-cls", "VLLM_MAX_STOP_STRINGS", "cache_salt", "weight_versions"]
    source = fetch(vllm_server.VERSIONS[0])
    for name in names:
        source.files = {path: text.replace(name, f"{name[:-1]}0") for path, text in source.files.items()}
    faults = "\n".join(faults_in(source, body))
    assert [name for name in names if name not in faults] == []
