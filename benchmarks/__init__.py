"""Benchmarks and long simulations. Run each as `python -m benchmarks.NAME`."""
