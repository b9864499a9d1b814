"""Datasets of recorded episodes, and a file for each format that they come in. It loads neither JAX nor PyTorch."""
