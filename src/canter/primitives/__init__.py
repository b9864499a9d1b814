"""Buffers, estimators, distributions, losses and normalizers for NumPy, PyTorch and JAX."""
