"""The training rows: the same networks, batch sizes and number of updates for every library."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.envs import python_cartpole, slow_pendulum


class Passes(NamedTuple):
    """An MLP's operations for one sample: forward; forward and back to the weights; forward and back to the input."""

    forward: int
    learning: int
    to_input: int

    @classmethod
    def of(cls, *sizes: int) -> "Passes":
        layers = [2 * a * b for a, b in itertools.pairwise(sizes)]
        return cls(sum(layers), 3 * sum(layers) - layers[0], 2 * sum(layers))


@dataclass(frozen=True)
class Workload:
    """`config` has Canter's keys, which Stable-Baselines3 shares where it is among the `peers`.

    `unit` env steps are a whole number of rounds. A turn is of `turn_steps`, or else lasts a set time.
    """

    title: str
    algorithm: str
    env: str | Callable[[], Any]
    n_envs: int
    hidden_sizes: tuple[int, int]
    config: dict[str, Any]
    obs_size: int
    n_outputs: int
    unit: int
    peers: tuple[str, ...]
    turn_steps: int | None = None

    def flops_per_step(self) -> float:
        """The matrix products that the algorithm cannot do without, for one env step."""
        policy = Passes.of(self.obs_size, *self.hidden_sizes, self.n_outputs * (2 if self.algorithm == "sac" else 1))
        if self.algorithm == "ppo":
            value = Passes.of(self.obs_size, *self.hidden_sizes, 1)
            return policy.forward + value.forward + self.config["n_epochs"] * (policy.learning + value.learning)
        rows = self.config["batch_size"] / self.config["train_freq"]
        if self.algorithm == "dqn":
            return policy.forward + rows * (policy.forward + policy.learning)
        q = Passes.of(self.obs_size + self.n_outputs, *self.hidden_sizes, 1)
        return policy.forward + rows * (policy.forward + policy.learning + 2 * (q.forward + q.learning + q.to_input))


_UNSCALED = {"normalize_obs": False, "normalize_reward": False}
AS_THE_PEERS = {
    "ppo": _UNSCALED | {"advantage_scope": "minibatch", "held_noise_share": None, "log_std_init": 0.0},
    "dqn": _UNSCALED | {"double": False, "dueling": False, "n_steps": 1, "huber_delta": 1.0, "held_noise_share": None},
    "sac": _UNSCALED | {"held_noise_share": None, "ent_coef_init": 1.0, "tau": 0.005},
}
"""Canter's keys that turn off what its defaults do and the peers' do not."""
_PPO = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.01}
_REPLAY = {"learning_rate": 3e-4, "gamma": 0.99, "buffer_size": 1_000_000, "learning_starts": 256, "gradient_steps": 1}
_TAKE_FUNCTIONS = ("SB3", "SBX")
_TAKE_IDS = (*_TAKE_FUNCTIONS, "rlox")

_PPO_CARTPOLE = Workload(
    "PPO CartPole",
    "ppo",
    "CartPole-v1",
    n_envs=8,
    hidden_sizes=(64, 64),
    config=_PPO | {"n_steps": 128, "n_epochs": 4, "batch_size": 256},
    obs_size=4,
    n_outputs=2,
    unit=1024,
    peers=(*_TAKE_IDS, "rejax"),
)
_DQN_CARTPOLE = replace(
    _PPO_CARTPOLE,
    title="DQN CartPole",
    algorithm="dqn",
    n_envs=1,
    config=_REPLAY | {"train_freq": 4, "batch_size": 64, "target_update_interval": 1000},
    unit=512,
)
_SAC_PENDULUM = Workload(
    "SAC Pendulum",
    "sac",
    "Pendulum-v1",
    n_envs=1,
    hidden_sizes=(256, 256),
    config=_REPLAY | {"train_freq": 1, "batch_size": 256},
    obs_size=3,
    n_outputs=1,
    unit=25,
    peers=(*_TAKE_IDS, "rejax", "RLtools"),
)
_IN_PYTHON = {"env": python_cartpole, "peers": _TAKE_FUNCTIONS}

WORKLOADS = {
    "ppo": _PPO_CARTPOLE,
    "dqn": _DQN_CARTPOLE,
    "sac": _SAC_PENDULUM,
    "ppo_pendulum": Workload(
        "PPO Pendulum",
        "ppo",
        "Pendulum-v1",
        n_envs=4,
        hidden_sizes=(64, 64),
        config={
            "learning_rate": 1e-3,
            "gamma": 0.9,
            "gae_lambda": 0.95,
            "ent_coef": 0.0,
            "n_steps": 1024,
            "n_epochs": 2,
            "batch_size": 256,
            "activation": "relu",
            "normalize_obs": True,
        },
        obs_size=3,
        n_outputs=1,
        unit=4096,
        peers=("RLtools",),
        turn_steps=303_104,
    ),
    "sac_small": replace(
        _SAC_PENDULUM,
        title="SAC Pendulum, 64x64",
        hidden_sizes=(64, 64),
        config=_SAC_PENDULUM.config
        | {"learning_rate": 1e-3, "batch_size": 100, "learning_starts": 100, "buffer_size": 10_000},
        peers=("RLtools",),
        turn_steps=10_000,
    ),
    "cheetah": Workload(
        "PPO HalfCheetah-v5",
        "ppo",
        "HalfCheetah-v5",
        n_envs=8,
        hidden_sizes=(64, 64),
        config=_PPO | {"n_steps": 256, "n_epochs": 10, "batch_size": 64},
        obs_size=17,
        n_outputs=6,
        unit=2048,
        peers=_TAKE_IDS,
    ),
    "python_ppo_1": replace(
        _PPO_CARTPOLE,
        title="PPO, 1 Python CartPole",
        n_envs=1,
        config=_PPO_CARTPOLE.config | {"n_steps": 1024},
        **_IN_PYTHON,
    ),
    "python_ppo_8": replace(_PPO_CARTPOLE, title="PPO, 8 Python CartPoles", **_IN_PYTHON),
    "python_dqn": replace(_DQN_CARTPOLE, title="DQN, Python CartPole", **_IN_PYTHON),
}

# These settings are the defaults of the peers' SAC.
SLOW_ENV = replace(
    _SAC_PENDULUM,
    title="SAC, Pendulum that waits 5 ms a step",
    env=slow_pendulum,
    config={"learning_starts": 100, "batch_size": 256, "learning_rate": 3e-4},
    peers=_TAKE_FUNCTIONS,
    turn_steps=2000,
)
