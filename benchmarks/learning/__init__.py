"""Benchmarks of what a run learns. They train the demo's model, and can be stopped and started again."""
