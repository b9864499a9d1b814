"""The defaults of Stable-Baselines3 2.9 and sb3-contrib, in Canter's keys. What they lack is turned off."""

from typing import Any

_ALL: dict[str, Any] = {"gamma": 0.99, "n_envs": 1, "frame_stack": 1, "optimizer": "adam", "clip_reward": False}
_ALL |= {"normalize_obs": False, "normalize_reward": False, "normalization": "clipped"}

_ON_POLICY = _ALL | {"hidden_sizes": (64, 64), "critic_hidden_sizes": None, "activation": "tanh", "ortho_init": True}
_ON_POLICY |= {"log_std_init": 0.0, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_A2C = _ON_POLICY | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False}
_A2C |= {"optimizer": "rmsprop"}
_PPO = _ON_POLICY | {"learning_rate": 3e-4, "n_steps": 2048, "gae_lambda": 0.95, "normalize_advantage": True}
_PPO |= {"batch_size": 64, "n_epochs": 10, "clip_range": 0.2, "clip_range_vf": None, "target_kl": None}
_PPO |= {"advantage_scope": "minibatch", "adaptive_kl": None, "held_noise_share": None}

_REPLAY = _ALL | {"buffer_size": 1_000_000, "learning_starts": 100, "gradient_steps": 1, "n_steps": 1}
_REPLAY |= {"activation": "relu", "prioritized": False, "held_noise_share": None, "hindsight_goals": 0}
_DQN = _REPLAY | {"learning_rate": 1e-4, "hidden_sizes": (64, 64), "batch_size": 32, "tau": 1.0, "train_freq": 4}
_DQN |= {"target_update_interval": 10_000, "max_grad_norm": 10.0, "huber_delta": 1.0, "double": False, "dueling": False}
_DQN |= {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05, "exploration_fraction": 0.1}

_CONTINUOUS = _REPLAY | {"critic_hidden_sizes": None, "batch_size": 256, "tau": 0.005, "train_freq": 1}
_SAC = _CONTINUOUS | {"learning_rate": 3e-4, "hidden_sizes": (256, 256)}
_SAC |= {"ent_coef": "auto", "ent_coef_init": 1.0, "target_entropy": "auto"}
_TQC = _SAC | {"n_critics": 2, "n_quantiles": 25, "top_quantiles_to_drop_per_net": 2}
_DDPG = _CONTINUOUS | {"learning_rate": 1e-3, "hidden_sizes": (400, 300), "noise_type": "normal", "noise_std": 0.0}
_TD3 = _DDPG | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5}

SB3_DEFAULTS: dict[str, dict[str, Any]] = {
    "a2c": _A2C,
    "ppo": _PPO,
    "dqn": _DQN,
    "ddpg": _DDPG,
    "td3": _TD3,
    "sac": _SAC,
    "tqc": _TQC,
}
