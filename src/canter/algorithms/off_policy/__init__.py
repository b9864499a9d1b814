"""Algorithms that learn from replay."""
