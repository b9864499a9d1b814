"""Algorithms that learn from fresh rollouts."""
