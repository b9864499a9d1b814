"""`teacher`: another run's policy, which labels the steps of a student."""
