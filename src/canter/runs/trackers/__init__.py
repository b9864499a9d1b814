"""Experiment trackers: sinks that may be slow or down, and that training therefore never waits for."""
