"""A run's state as a checkpoint file, and back."""
