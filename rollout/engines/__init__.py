"""Inference engines. `base` holds the protocol; only `embedded` loads torch."""
