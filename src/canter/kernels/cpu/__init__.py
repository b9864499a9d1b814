"""Numba kernels, for NumPy arrays and CPU tensors."""
