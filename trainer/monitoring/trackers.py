"""TensorBoard, Weights & Biases and Prometheus. Each has a thread, so none can stop or slow training."""

import logging
import math
import queue
import re
import threading
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from buffer.errors import ConfigError
from trainer.run_folder.config_files import to_toml
from trainer.settings import Config

log = logging.getLogger(__name__)

# A tracker that is more than this many steps behind misses some.
BACKLOG = 10_000
CLOSE_SECONDS = 20.0
# These match the metrics whose names contain a name that the user chose, which is the second group. For example,
# "task/my maths/reward_mean" becomes the gauge saltstream_task_reward_mean{name="my maths"}.
_USERS_NAMES = (
    r"(?s)((?:eval/|eval/stderr/)?task)/(.*)(/\w+)",
    r"(?s)((?:eval/|eval/stderr/)?(?:reward|metric))/(.*)()",
)

Write = Callable[[int, dict[str, float]], object]
Tracker = Callable[[Config, str, int], AbstractContextManager[Write]]
"""Takes the config, the run's id and the step that the run resumes after, and yields a function to write with."""


@contextmanager
def _tensorboard(config: Config, _run_id: str, after_step: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(f"{config.run.dir}/tensorboard", purge_step=after_step + 1) as writer:
        yield write


@contextmanager
def _wandb(config: Config, run_id: str, _after_step: int) -> Iterator[Write]:
    import wandb

    with wandb.init(
        project=config.track.wandb,
        name=config.run.name,
        id=run_id,
        resume="allow",
        dir=config.run.dir,
        config=tomllib.loads(to_toml(config)),
        # W&B's metadata is off, because it has the command line, which may hold a password.
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, reinit="create_new"),
    ) as run:
        # Charts use our step, because W&B's own cannot go back when a run resumes from an older checkpoint.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log(values | {"step": step})


@contextmanager
def _prometheus(config: Config, _run_id: str, _after_step: int) -> Iterator[Write]:
    from prometheus_client import CollectorRegistry, Gauge, start_http_server

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in (values | {"step": step}).items():
            family, labels = name, {"run": config.run.name}
            if named := next(filter(None, (re.fullmatch(form, name) for form in _USERS_NAMES)), None):
                # A gauge's name allows few characters, but a label may hold any text.
                family, labels["name"] = named[1] + named[3], named[2]
            if family not in gauges:
                metric = "saltstream_" + re.sub(r"\W", "_", family.replace("@", "_at_"))
                gauges[family] = Gauge(metric, f"{family} in the latest step", labels, registry=registry)
            gauges[family].labels(**labels).set(value)

    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    server, _ = start_http_server(config.track.prometheus_port or 0, config.track.prometheus_host, registry)
    try:
        yield write
    finally:
        server.shutdown()
        server.server_close()


def _chosen(config: Config) -> dict[str, Tracker]:
    """The trackers that the config turns on, by the name of the module that each needs."""
    track = config.track
    known = {
        "tensorboard": (track.tensorboard, _tensorboard),
        "wandb": (track.wandb, _wandb),
        "prometheus_client": (track.prometheus_port, _prometheus),
    }
    return {module: tracker for module, (wanted, tracker) in known.items() if wanted}


def check_installed(config: Config) -> None:
    for module in _chosen(config):
        if find_spec(module) is None:
            raise ConfigError(f"A tracker needs the package {module}. Run: pip install {module}")


def _numbers(metrics: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value) and name not in ("step", "time"):
            yield prefix + name, value


class Trackers:
    def __init__(self, config: Config, run_id: str, after_step: int) -> None:
        self._threads: dict[queue.Queue[Any], threading.Thread] = {}
        for name, tracker in _chosen(config).items():
            steps: queue.Queue[Any] = queue.Queue(BACKLOG)
            arguments = (name, tracker(config, run_id, after_step), steps)
            self._threads[steps] = threading.Thread(target=_feed, args=arguments, name=name, daemon=True)
            self._threads[steps].start()

    def add(self, metrics: Mapping[str, Any], prefix: str = "") -> None:
        self._put((metrics["step"], dict(_numbers(metrics, prefix))))

    def close(self) -> None:
        self._put(None)
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads.values():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    f"The tracker {thread.name} did not finish in {CLOSE_SECONDS:g} s, and may lack some steps"
                )

    def _put(self, item: object) -> None:
        for steps in self._threads:
            with suppress(queue.Full):
                steps.put_nowait(item)


def _feed(name: str, tracker: AbstractContextManager[Write], steps: "queue.Queue[Any]") -> None:
    try:
        with tracker as write:
            for step, values in iter(steps.get, None):
                write(step, values)
    except Exception as error:
        log.warning(
            f"The tracker {name} has failed, and training goes on without it. {type(error).__name__}: {error}"
        )
