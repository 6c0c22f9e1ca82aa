"""Run config, data, packing, losses, weight publishing, checkpoints and launching."""
