"""Python imports this at start-up, in every process that has this folder on its PYTHONPATH."""

from tests.support.simulated_gpu import activation

activation.install_when_torch_is_imported()
