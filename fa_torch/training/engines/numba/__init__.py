"""The `numba` engine: built-in networks on a CPU."""
