"""Runs vLLM with what training needs.

usage: python -m rollout.vllm_server MODEL [vLLM's flags]

Your flags come after ours, so they win. The server listens on 127.0.0.1:8000 unless --host and
--port say otherwise. Its /pause and /collective_rpc routes take no API key: never publish the port.
"""

import os
import sys
from importlib import metadata, util

from buffer.console import python_path, run_command, version
from buffer.errors import ConfigError

FLAGS = [
    *("--host", "127.0.0.1"),
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--enable-scale-out",
    *("--logprobs-mode", "processed_logprobs"),
    *("--generation-config", "vllm"),
    *("--middleware", "rollout.engines.vllm_control.Routes"),
    *("--worker-extension-cls", "rollout.engines.vllm_extension.Extension"),
    "--disable-uvicorn-access-log",
]
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}

# The CPU build's own block size is 128 tokens, and a shorter prefix never hits the cache.
CPU_FLAGS = [*("--dtype", "float32"), *("--block-size", "32"), "--enforce-eager"]
CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
}


def _is_cpu_build() -> bool:
    return any("cpu" in found.name + found.version for name in ("vllm", "vllm-cpu")
               for found in metadata.distributions(name=name))  # fmt: skip


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"], ["--version"]):
        print(version() if arguments[0] == "--version" else __doc__)
        return 0
    if not arguments or arguments[0].startswith("-"):
        raise ConfigError("Name the model first: python -m rollout.vllm_server MODEL [vLLM's flags]")
    if util.find_spec("vllm") is None:
        raise ConfigError(
            'vLLM is not installed here. In the Saltstream checkout, run: pip install ".[vllm]"'
        )
    if missing := [name for name in ("xxhash", "zstandard") if util.find_spec(name) is None]:
        raise ConfigError(
            f"The server needs more to load weights. Run: {sys.executable} -m pip install {' '.join(missing)}"
        )

    cpu = _is_cpu_build()
    environment = ENVIRONMENT | (CPU_ENVIRONMENT if cpu else {}) | dict(os.environ)
    environment["PYTHONPATH"] = python_path()  # vLLM's own processes import our classes
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", arguments[0]]
    os.execve(sys.executable, [*command, *FLAGS, *(CPU_FLAGS if cpu else []), *arguments[1:]], environment)


if __name__ == "__main__":
    run_command(main)
