"""RL Baselines3 Zoo's hyperparameters as a config that means what they mean to Stable-Baselines3."""
