"""Inference engines. `base` holds the protocol; only `embedded` and its parts load torch."""
