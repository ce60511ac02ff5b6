"""One module for each feature, run as `python -m benchmarks.NAME`. docs/performance.md gives the method."""
