"""What each algorithm must reach to count as validated."""

from typing import NamedTuple

from canter.envs.no_velocity import NO_VELOCITY_ID


class Task(NamedTuple):
    env: str
    score: float
    episodes: int = 20


# Gymnasium's reward thresholds.
CARTPOLE = Task("CartPole-v1", 475)
CARTPOLE_NO_VELOCITY = Task(NO_VELOCITY_ID, 475)
ACROBOT = Task("Acrobot-v1", -100)
INVERTED_PENDULUM = Task("InvertedPendulum-v5", 950)
# A little under RL Zoo's results. Start states vary widely, hence the episodes.
PENDULUM = Task("Pendulum-v1", -200, episodes=100)
# A little under CleanRL's PPO at a million steps.
HALF_CHEETAH = Task("HalfCheetah-v5", 1300)
HOPPER = Task("Hopper-v5", 2000)

TASKS = {
    "vpg": (CARTPOLE, INVERTED_PENDULUM),
    "a2c": (CARTPOLE, ACROBOT),
    "ppo": (CARTPOLE, ACROBOT, PENDULUM, HALF_CHEETAH, HOPPER),
    "trpo": (CARTPOLE, HOPPER),
    "recurrent_ppo": (CARTPOLE_NO_VELOCITY,),
    "dqn": (CARTPOLE, ACROBOT),
    "pqn": (CARTPOLE, ACROBOT),
    "ddpg": (PENDULUM,),
    "td3": (PENDULUM, INVERTED_PENDULUM),
    "sac": (PENDULUM, INVERTED_PENDULUM),
    "crossq": (PENDULUM, INVERTED_PENDULUM),
    "tqc": (PENDULUM, INVERTED_PENDULUM),
    "mpo": (PENDULUM, INVERTED_PENDULUM),
    "awr": (CARTPOLE, INVERTED_PENDULUM),
}
