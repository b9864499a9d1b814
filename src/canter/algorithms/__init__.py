"""The algorithms. Each is a frozen dataclass whose fields are its config keys."""

from canter.algorithms.base import Algorithm, Batch, Feedback, Replay, Rollouts
from canter.algorithms.off_policy.awr import AWR
from canter.algorithms.off_policy.crossq import CrossQ
from canter.algorithms.off_policy.ddpg import DDPG
from canter.algorithms.off_policy.dqn import DQN
from canter.algorithms.off_policy.mpo import MPO
from canter.algorithms.off_policy.sac import SAC
from canter.algorithms.off_policy.td3 import TD3
from canter.algorithms.off_policy.tqc import TQC
from canter.algorithms.on_policy.a2c import A2C
from canter.algorithms.on_policy.ppo import PPO
from canter.algorithms.on_policy.pqn import PQN
from canter.algorithms.on_policy.recurrent_ppo import RecurrentPPO
from canter.algorithms.on_policy.trpo import TRPO
from canter.algorithms.on_policy.vpg import VPG

__all__ = [
    "A2C",
    "AWR",
    "DDPG",
    "DQN",
    "MPO",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "VPG",
    "Algorithm",
    "Batch",
    "CrossQ",
    "Feedback",
    "RecurrentPPO",
    "Replay",
    "Rollouts",
]
