"""The numba kernels. They check no arguments: their callers in ``core`` do."""
