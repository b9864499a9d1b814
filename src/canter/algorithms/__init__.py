"""The algorithms. Each is a frozen dataclass whose fields are its config keys."""

from canter.algorithms.base import Algorithm, Fitted
from canter.algorithms.data import Batch, Feedback, Hindsight, Recorded, Replay, Rollouts
from canter.algorithms.dreamer import Dreamer
from canter.algorithms.multi_agent.mappo import MAPPO
from canter.algorithms.multi_agent.qmix import QMIX
from canter.algorithms.off_policy.awr import AWR
from canter.algorithms.off_policy.crossq import CrossQ
from canter.algorithms.off_policy.ddpg import DDPG
from canter.algorithms.off_policy.dqn import DQN
from canter.algorithms.off_policy.mpo import MPO
from canter.algorithms.off_policy.sac import SAC
from canter.algorithms.off_policy.td3 import TD3
from canter.algorithms.off_policy.tqc import TQC
from canter.algorithms.offline.bc import BC
from canter.algorithms.offline.calql import CalQL
from canter.algorithms.offline.cql import CQL
from canter.algorithms.offline.diffusion import Diffusion
from canter.algorithms.offline.dt import DT
from canter.algorithms.offline.iql import IQL
from canter.algorithms.offline.td3_bc import TD3BC
from canter.algorithms.offline.trees import RCDTP, RWDTP
from canter.algorithms.on_policy.a2c import A2C
from canter.algorithms.on_policy.impala import IMPALA
from canter.algorithms.on_policy.ppo import PPO
from canter.algorithms.on_policy.pqn import PQN
from canter.algorithms.on_policy.recurrent_ppo import RecurrentPPO
from canter.algorithms.on_policy.trpo import TRPO
from canter.algorithms.on_policy.vpg import VPG

__all__ = [
    "A2C",
    "AWR",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "DT",
    "IMPALA",
    "IQL",
    "MAPPO",
    "MPO",
    "PPO",
    "PQN",
    "QMIX",
    "RCDTP",
    "RWDTP",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "TRPO",
    "VPG",
    "Algorithm",
    "Batch",
    "CalQL",
    "CrossQ",
    "Diffusion",
    "Dreamer",
    "Feedback",
    "Fitted",
    "Hindsight",
    "Recorded",
    "RecurrentPPO",
    "Replay",
    "Rollouts",
]
