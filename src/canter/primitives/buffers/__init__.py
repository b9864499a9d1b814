"""Replay and rollout storage."""
