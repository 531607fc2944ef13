"""The numba kernels that compute Shapley values. docs/algorithms.md has an example of each."""
