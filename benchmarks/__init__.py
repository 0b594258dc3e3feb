"""The full benchmarks, in folders like the package's. `python -m benchmarks` lists them."""
