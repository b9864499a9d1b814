"""The algorithms, each a frozen dataclass whose fields are its config keys, and the parts that they are built from."""

from canter.algorithms.base import Algorithm, Fitted
from canter.algorithms.data import Batch, Feedback, Hindsight, Recorded, Replay, Rollouts
from canter.algorithms.dreamer import Dreamer
from canter.algorithms.multi_agent.mappo import MAPPO
from canter.algorithms.multi_agent.qmix import QMIX
from canter.algorithms.multi_agent.self_play import SelfPlay
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.off_policy.awr import AWR
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.off_policy.crossq import CrossQ
from canter.algorithms.off_policy.ddpg import DDPG
from canter.algorithms.off_policy.dqn import DQN
from canter.algorithms.off_policy.mpo import MPO
from canter.algorithms.off_policy.sac import SAC
from canter.algorithms.off_policy.td3 import TD3
from canter.algorithms.off_policy.tqc import TQC
from canter.algorithms.off_policy.xqc import XQC
from canter.algorithms.offline.bc import BC
from canter.algorithms.offline.calql import CalQL
from canter.algorithms.offline.cql import CQL
from canter.algorithms.offline.diffusion import Diffusion
from canter.algorithms.offline.dt import DT
from canter.algorithms.offline.iql import IQL
from canter.algorithms.offline.rcdtp import RCDTP
from canter.algorithms.offline.rwdtp import RWDTP
from canter.algorithms.offline.td3_bc import TD3BC
from canter.algorithms.on_policy.a2c import A2C
from canter.algorithms.on_policy.distill import Distill
from canter.algorithms.on_policy.impala import IMPALA
from canter.algorithms.on_policy.ppo import PPO
from canter.algorithms.on_policy.pqn import PQN
from canter.algorithms.on_policy.recurrent_ppo import RecurrentPPO
from canter.algorithms.on_policy.trpo import TRPO
from canter.algorithms.on_policy.vpg import VPG
from canter.algorithms.parts.advantages import (
    Samples,
    advantage_weights,
    clone_weighted,
    estimate_advantages,
    fit_baseline,
    ppo_epochs,
    scaled_advantages,
)
from canter.algorithms.parts.conservative import action_proposals, fit_multiplier, soft_maximum
from canter.algorithms.parts.critics import (
    ACTOR_METRICS,
    CriticLoss,
    fit_actor,
    fit_critic,
    squared_errors,
    weighted_mean,
)
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.entropy import SOFT_ACTOR_METRICS, SoftActor, fit_soft_actor, in_batch_units
from canter.algorithms.parts.exploration import EpsilonGreedy, epsilon_greedy, noisy_action
from canter.algorithms.parts.history import return_to_go, shift_in
from canter.algorithms.parts.minibatches import merge_leading_axes, minibatch_epochs, swap_leading_axes
from canter.algorithms.parts.optimize import Optimizer, Trained, descend, polyak
from canter.algorithms.parts.transitions import Transitions, n_step_transitions
from canter.algorithms.parts.trees import TreePolicy

__all__ = [
    "A2C",
    "ACTOR_METRICS",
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
    "SOFT_ACTOR_METRICS",
    "TD3",
    "TD3BC",
    "TQC",
    "TRPO",
    "VPG",
    "XQC",
    "Algorithm",
    "Batch",
    "CalQL",
    "CriticLoss",
    "CrossQ",
    "Delay",
    "Diffusion",
    "Distill",
    "Dreamer",
    "EpsilonGreedy",
    "Feedback",
    "Fitted",
    "Hindsight",
    "NeuralAlgorithm",
    "OffPolicy",
    "Optimizer",
    "Recorded",
    "RecurrentPPO",
    "Replay",
    "Rollouts",
    "Samples",
    "SelfPlay",
    "SoftActor",
    "Trained",
    "Transitions",
    "TreePolicy",
    "action_proposals",
    "advantage_weights",
    "clone_weighted",
    "descend",
    "epsilon_greedy",
    "estimate_advantages",
    "fit_actor",
    "fit_baseline",
    "fit_critic",
    "fit_multiplier",
    "fit_soft_actor",
    "in_batch_units",
    "merge_leading_axes",
    "minibatch_epochs",
    "n_step_transitions",
    "noisy_action",
    "polyak",
    "ppo_epochs",
    "return_to_go",
    "scaled_advantages",
    "shift_in",
    "soft_maximum",
    "squared_errors",
    "swap_leading_axes",
    "weighted_mean",
]
