"""Joins a run, before or after its trainer starts, and generates until the run finishes."""

import argparse
import importlib
import os
import resource
import secrets
import socket
from contextlib import suppress

import anyio

from buffer.client.producer import Producer, RunView
from buffer.settings import CONNECT_SECONDS
from rollout.chat.template import Chat
from rollout.cli import add_run_arguments, command_parser, run_command, stop_signals
from rollout.engines.base import Engine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine, preflight
from rollout.model.allocator import importing_model_libraries, keep_freed_memory
from rollout.service import Worker
from rollout.settings import WorkerSpec
from rollout.variables import task_environment


def _arguments() -> argparse.Namespace:
    parser = command_parser("rollout.worker", __doc__)
    add_run_arguments(parser)
    add = parser.add_argument
    add("--engine", metavar="URL", help="a vLLM server (default: the embedded engine)")
    default_name = f"{socket.gethostname()}-{os.getpid()}"
    add("--name", default=default_name, help="shown in Redis (default: host and pid)")
    add(
        "--wait", metavar="SECONDS", type=float, default=CONNECT_SECONDS, help="for Redis and vLLM to come up"
    )
    add(
        "--memory-share",
        metavar="FRACTION",
        type=float,
        help="the part of its GPU that the embedded engine may use (default: what is free)",
    )
    add(
        "--takes-turns",
        action="store_true",
        help="sleep while the trainer computes (the trainer gives this to its own workers where it has planned so)",
    )
    arguments = parser.parse_args()
    if arguments.memory_share is not None and (arguments.engine or not 0 < arguments.memory_share <= 1):
        parser.error("--memory-share takes a fraction such as 0.3, and is for the embedded engine alone")
    return arguments


async def _work(arguments: argparse.Namespace, producer: Producer) -> None:
    def make_engine(spec: WorkerSpec, view: RunView, chat: Chat) -> Engine:
        if arguments.engine:
            user = ServerUser(view.run_id, spec.run_name, producer.report.name, view.lease_s)
            return VllmEngine(arguments.engine, user)
        from rollout.engines.embedded.engine import EmbeddedEngine

        return EmbeddedEngine(
            spec.dtype,
            spec.max_context_tokens,
            spec.engine.cache_tokens,
            chat.decode,
            kernels=spec.engine.kernels,
            memory_share=arguments.memory_share,
            processor=chat.processor,
        )

    async def warm_up() -> None:
        if arguments.engine:
            await preflight(arguments.engine, arguments.wait)
        else:  # takes seconds, best spent while the trainer is loading too
            with importing_model_libraries():
                await anyio.to_thread.run_sync(importlib.import_module, "rollout.engines.embedded.engine")

    await producer.connection.connect(arguments.wait)
    await Worker(producer, make_engine, arguments.takes_turns).run(await producer.beat(), warm_up)


async def _main(arguments: argparse.Namespace) -> None:
    # In a container, a restarted worker has the same host and pid. The suffix keeps it from inheriting old leases.
    producer = Producer(arguments.redis, arguments.run, f"{arguments.name}-{secrets.token_hex(2)}")

    async def stop_on_signal(scope: anyio.CancelScope) -> None:
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            await anext(signals)
        scope.cancel()
        await producer.leave()  # at once: environments may take a while to close

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_on_signal, tasks.cancel_scope)
            await _work(arguments, producer)
            tasks.cancel_scope.cancel()
    finally:
        await producer.connection.close()


def raise_open_file_limit() -> None:
    """Each open request to vLLM is a socket."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most == resource.RLIM_INFINITY else most, most))


def main() -> None:
    arguments = _arguments()
    for name in ("NO_PROXY", "no_proxy"):  # agents reach our server on loopback
        given = os.environ.get(name) or os.environ.get(name.swapcase())
        os.environ[name] = f"{given},127.0.0.1" if given else "127.0.0.1"
    if not arguments.engine:
        keep_freed_memory()
    raise_open_file_limit()
    with task_environment():
        anyio.run(_main, arguments)


if __name__ == "__main__":
    run_command(main)
