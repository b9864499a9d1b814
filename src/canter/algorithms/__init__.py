"""The algorithms. Each is a frozen dataclass whose fields are its config keys."""

from canter.algorithms.base import Algorithm, Batch, Feedback, Replay, Rollouts
from canter.algorithms.off_policy.dqn import DQN
from canter.algorithms.off_policy.sac import SAC
from canter.algorithms.on_policy.ppo import PPO

__all__ = ["DQN", "PPO", "SAC", "Algorithm", "Batch", "Feedback", "Replay", "Rollouts"]
