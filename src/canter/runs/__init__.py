"""Configs, progress and run folders. Nothing here imports JAX or PyTorch."""
