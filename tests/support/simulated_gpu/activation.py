"""Gives the simulated GPU to a process and all its children. A process that imports no torch still loads none."""

import importlib.machinery
import os
import sys
from pathlib import Path

from tests.support.simulated_gpu import card, shim

# It holds the prefix of the Python that is simulated. vLLM's environment has another torch, and is left alone.
SIMULATED_PYTHON = "SIMULATED_GPU_PYTHON"


def environment():
    """The variables that a process must be started with."""
    folders = [str(Path(__file__).with_name("startup")), str(shim.ROOT), os.environ.get("PYTHONPATH")]
    return {SIMULATED_PYTHON: sys.prefix, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def is_active():
    """Whether this process's GPU is the simulated one."""
    return os.environ.get(SIMULATED_PYTHON) == sys.prefix and bool(card.visible())


def install_when_torch_is_imported():
    if is_active():
        sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    """Finds torch as Python would, and wraps the running of its `__init__.py`."""

    def find_spec(self, name, _path=None, _target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        run_torch = spec.loader.exec_module

        def run_with_gpu(module):
            shim.load(Path(spec.origin).parent)
            run_torch(module)
            importlib.import_module("tests.support.simulated_gpu.install").install()

        spec.loader.exec_module = run_with_gpu
        return spec
