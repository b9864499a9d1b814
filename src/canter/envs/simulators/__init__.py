"""Simulators that step batches of PyTorch tensors. These modules import PyTorch, so they are loaded on demand."""
