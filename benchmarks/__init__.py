"""Each module is one comparison: `python -m benchmarks.NAME`. docs/benchmarks.md has the results."""
