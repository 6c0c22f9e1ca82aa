"""Runs vLLM with what training needs.

usage: python -m rollout.vllm_server MODEL [vLLM's flags]

Your flags win over ours, in a --config file too. The server listens on 127.0.0.1:8000 unless --host
and --port say otherwise. Some of vLLM's routes take no API key: never publish the port.
"""

import logging
import os
import sys
from collections.abc import Mapping
from importlib import metadata, util
from itertools import pairwise
from pathlib import Path

from buffer.errors import ConfigError
from rollout.cli import run_command, version
from rollout.engines.vllm.api import ENTRY, SCHEDULER
from rollout.engines.vllm.top_logprobs import logprobs_for
from rollout.settings import MOST_KEPT
from rollout.variables import python_path

log = logging.getLogger(__name__)

USAGE = "python -m rollout.vllm_server MODEL [vLLM's flags]"
INSTALL = 'In the Saltstream checkout, run: pip install -c constraints-vllm.txt ".[vllm]"'

# We call vLLM's internals, so a version is listed only if tests/rollout/test_vllm_versions.py passes on its source.
VERSIONS = ("0.32.0", "0.33.0")

# vLLM adds any middleware of the user's to this one.
MIDDLEWARE = ["--middleware", "rollout.engines.vllm.control.Routes"]

FLAGS = [
    *("--host", "127.0.0.1"),
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--enable-scale-out",
    *("--logprobs-mode", "processed_logprobs"),
    *("--max-logprobs", str(logprobs_for(MOST_KEPT))),
    *("--generation-config", "vllm"),
    # We publish Hugging Face's format. Left to choose, vLLM prefers Mistral's where a model has both.
    *("--config-format", "hf"),
    *("--load-format", "hf"),
    *("--worker-extension-cls", "rollout.engines.vllm.extension.Extension"),
    # With priorities, the requests that check a sync need not wait behind those of episodes.
    *("--scheduling-policy", "priority"),
    *("--scheduler-cls", SCHEDULER),
    "--disable-uvicorn-access-log",
]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM's own limit is 4, and a request has the run's stop strings as well as an agent's.
    "VLLM_MAX_STOP_STRINGS": "1024",
}

# The CPU build's own block size is 128 tokens, and a shorter prefix never hits the cache.
CPU_FLAGS = [*("--dtype", "float32"), *("--block-size", "32"), "--enforce-eager"]
CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
}

# This is less than vLLM's default, because a sync needs room for one layer's weights beside the KV cache.
GPU_MEMORY = ["--gpu-memory-utilization", "0.85"]
_SIZE_THE_CACHE = (
    "--gpu-memory-utilization",
    "--device-memory-utilization",
    "--kv-cache-memory-bytes",
    "--num-gpu-blocks-override",
)

# Only `vllm serve` acts on these. ENTRY accepts them and runs one ordinary HTTP server all the same.
_IGNORED = (
    "--api-server-count",
    "--headless",
    "--grpc",
    "--grpc-port",
    "--data-parallel-multi-port-external-lb",
    "--data-parallel-supervisor-port",
    "--dp-supervisor-probe-interval-s",
    "--dp-supervisor-probe-timeout-s",
    "--dp-supervisor-probe-failure-threshold",
)
# What we do depends on these flags, so we have to recognise them.
_READ_BY_US = (*_IGNORED, *_SIZE_THE_CACHE, "--dtype", "--enable-lora", "--mm-processor-kwargs")
# vLLM's help gives the first two as other names for a flag, and its log suggests the third.
_OTHER_NAMES = {
    "-asc": "--api-server-count",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
}


def _installed() -> metadata.Distribution:
    """The vLLM of this Python, which must be one of `VERSIONS`."""
    found = [one for name in ("vllm-cpu", "vllm") for one in metadata.distributions(name=name)]
    if not found:
        raise ConfigError(f"vLLM is not installed here. {INSTALL}")
    # What follows a plus sign names the build, as in 0.32.0+cpu.
    if found[0].version.partition("+")[0] not in VERSIONS:
        raise ConfigError(
            f"{sys.executable} has vLLM {found[0].version}, and Saltstream loads weights only into "
            f"{' and '.join(VERSIONS)}. Run: {sys.executable} -m pip install vllm=={VERSIONS[0]}"
        )
    return found[0]


def _full_name(flag: str) -> str:
    """The usual spelling of a flag. vLLM takes underscores for hyphens."""
    name = flag.replace("_", "-")
    name = _OTHER_NAMES.get(name, name)
    # vLLM would also accept the first letters of a name, and we would then miss the flag.
    if name not in _READ_BY_US and (longer := [known for known in _READ_BY_US if known.startswith(name)]):
        raise ConfigError(f"Write vLLM's flag {flag} in full, as in {' or '.join(longer)}, if you mean that.")
    return name


def _parse(flags: list[str]) -> dict[str, object]:
    """Each flag's last value. `--a 1 --b --no-c` gives {"--a": "1", "--b": True, "--c": False}."""
    found: dict[str, object] = {}
    for word, following in pairwise([*flags, "-"]):
        name, _, value = word.partition("=")
        if name.startswith(("--no-", "--no_")):
            found[_full_name(f"--{name[5:]}")] = False
        elif name.startswith("-") and name.strip("-"):
            found[_full_name(name)] = value or following.startswith("-") or following
    return found


def _read_config(path: str) -> dict[str, object]:
    import yaml  # type: ignore[import-untyped]

    try:
        config = yaml.safe_load(Path(path).read_text())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"--config {path} must hold vLLM's flags as lines of `name: value`.")
    return {_full_name(f"--{name}"): value for name, value in config.items()}


def _users_flags(flags: list[str]) -> dict[str, object]:
    """The flags from the command line and its --config file. Those that vLLM would ignore are refused."""
    given = _parse(flags)
    if "--config" in given:
        if "--config" not in flags or given["--config"] is True:
            raise ConfigError("vLLM reads a file of flags only when it is given as two words: --config FILE")
        given = _read_config(str(given["--config"])) | given
    for name in _IGNORED:
        if given.get(name, False) is not False and (name, str(given[name])) != ("--api-server-count", "1"):
            raise ConfigError(
                f"{name} has no effect here, because weight syncs need a server with one HTTP process. "
                "Leave it out. To generate more, start more servers."
            )
    return given


def vllm_command(
    model: str, flags: list[str], inherited: Mapping[str, str], *, cpu: bool
) -> tuple[list[str], dict[str, str]]:
    """The command that starts vLLM, and its environment."""
    given = _users_flags(flags)
    defaults = _parse(FLAGS + (CPU_FLAGS if cpu else []))
    environment = ENVIRONMENT | (CPU_ENVIRONMENT if cpu else {})
    # Without images, a vision tower would only take memory. With them, the processor must normalise the pixels. vLLM
    # would do that itself, and skips it if the processor's config leaves the settings at their defaults.
    takes_images = "--mm-processor-kwargs" in given
    defaults["--no-mm-device-do-normalize" if takes_images else "--language-model-only"] = True
    if not cpu and given.keys().isdisjoint(_SIZE_THE_CACHE):
        defaults |= _parse(GPU_MEMORY)
    if not cpu and given.get("--dtype") in ("float32", "float"):
        if given.get("--enable-lora"):
            raise ConfigError(
                "On a GPU, vLLM's LoRA kernels need 16 bits, so --enable-lora cannot run in float32. "
                "Set model.dtype = bfloat16, and give --dtype bfloat16 to a server that you start yourself. "
                "On a card without bfloat16, use the embedded engine: leave out engine.devices and engine.urls."
            )
        # float32 attention runs in Triton, whose products otherwise keep only 10 bits of mantissa.
        environment["TRITON_F32_DEFAULT"] = "ieee"
    if inherited.get("VLLM_SERVER_DEV_MODE", "0") != "0":
        log.warning(
            "VLLM_SERVER_DEV_MODE is set, so whoever reaches this port can pause the server or replace its "
            "weights without an API key. Training does not need it."
        )

    entry = "rollout.engines.vllm.with_pillow" if takes_images else ENTRY
    command = [sys.executable, "-m", entry, "--model", model, *MIDDLEWARE]
    for name, value in defaults.items():
        # vLLM prefers the command line to a --config file, so our default must not be there if the user has a value.
        if name not in given:
            command += [name] if value is True else [name, str(value)]
    return command + flags, environment | dict(inherited)


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"], ["--version"]):
        print(version() if arguments[0] == "--version" else __doc__)
        return 0
    if not arguments or arguments[0].startswith("-"):
        raise ConfigError(f"Name the model first: {USAGE}")
    model, *flags = arguments
    if flags and not flags[0].startswith("-"):
        raise ConfigError(f"Only flags may follow the model, and {flags[0]!r} is not one: {USAGE}")
    vllm = _installed()
    if missing := [name for name in ("xxhash", "zstandard") if util.find_spec(name) is None]:
        raise ConfigError(
            f"The server needs more to load weights. Run: {sys.executable} -m pip install {' '.join(missing)}"
        )

    command, environment = vllm_command(model, flags, os.environ, cpu="cpu" in vllm.name + vllm.version)
    # vLLM's own processes import our classes.
    environment["PYTHONPATH"] = python_path(same_python=True)
    os.execve(sys.executable, command, environment)


if __name__ == "__main__":
    run_command(main)
