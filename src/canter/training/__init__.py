"""Collectors, the learner, checkpoints and callbacks: everything between an algorithm and its env."""
