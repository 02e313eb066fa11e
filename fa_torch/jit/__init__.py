"""What all Numba kernels share: the decorator, threads, random streams and vector arithmetic."""
