"""Run config, data, packing, losses, weight publishing, checkpoints and launching."""

from trainer.api import plan, train

__all__ = ["plan", "train"]
