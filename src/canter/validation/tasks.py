"""What each algorithm must reach to count as validated."""

from typing import NamedTuple


class Task(NamedTuple):
    env: str
    score: float
    episodes: int = 20


# Gymnasium's reward thresholds.
CARTPOLE = Task("CartPole-v1", 475)
ACROBOT = Task("Acrobot-v1", -100)
INVERTED_PENDULUM = Task("InvertedPendulum-v5", 950)
# A little under RL Zoo's results. Start states vary widely, hence the episodes.
PENDULUM = Task("Pendulum-v1", -200, episodes=100)
# A little under CleanRL's PPO at a million steps.
HALF_CHEETAH = Task("HalfCheetah-v5", 1300)
HOPPER = Task("Hopper-v5", 2000)

TASKS = {
    "ppo": (CARTPOLE, ACROBOT, PENDULUM, HALF_CHEETAH, HOPPER),
    "dqn": (CARTPOLE, ACROBOT),
    "sac": (PENDULUM, INVERTED_PENDULUM),
}
