"""Translates RL Baselines3 Zoo's hyperparameters into a Canter config with the same meaning."""
