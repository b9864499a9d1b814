"""Canter on a GPU, checked and then timed: `python -m benchmarks.gpu`."""
