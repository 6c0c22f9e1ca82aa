"""The environment variables of our processes: which ones a task may see, and the PYTHONPATH of a child."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buffer.settings import REDIS_URL

PACKAGES = ("buffer", "rollout", "trainer")

# These variables hold our credentials. `task_environment` moves them from the environment to `_hidden`.
OWN_VARIABLES = (REDIS_URL, "VLLM_API_KEY")
_hidden: dict[str, str] = {}

# With OPENAI_API_KEY set, the openai-agents SDK would otherwise upload every episode.
_TASK_DEFAULTS = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}


@contextmanager
def task_environment() -> Iterator[None]:
    """Hide our credentials from a task's code, and from the programs that such code starts."""
    taken = {name: os.environ[name] for name in OWN_VARIABLES if name in os.environ}
    added = {name: value for name, value in _TASK_DEFAULTS.items() if name not in os.environ}
    _hidden.update(taken)
    for name in taken:
        del os.environ[name]
    os.environ.update(added)
    try:
        yield
    finally:
        os.environ.update(taken)
        for name in taken:
            del _hidden[name]
        for name in added:
            os.environ.pop(name, None)


def own_variable(name: str) -> str:
    """One of `OWN_VARIABLES`, also inside `task_environment`. Empty if it is not set."""
    return os.environ.get(name) or _hidden.get(name, "")


def python_path(*, same_python: bool = False) -> str:
    """A PYTHONPATH under which a child finds these packages, and keeps its own torch and the like.

    When installed from a wheel, our packages lie among all of this Python's libraries, which would shadow
    another Python's own. Such a child gets a temporary folder that holds links to our three packages alone.
    """
    # resolve() would follow those links, if this process is itself such a child.
    root = Path(__file__).absolute().parents[1]
    ours = str(root)
    if any(root.glob("saltstream-*.dist-info")):
        ours = "" if same_python else _links_to_packages(root)
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), ours]))


@functools.cache
def _links_to_packages(root: Path) -> str:
    folder = tempfile.mkdtemp(prefix="saltstream-packages-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for package in PACKAGES:
        Path(folder, package).symlink_to(root / package)
    return folder
