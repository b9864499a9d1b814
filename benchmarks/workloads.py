"""The training rows: the same networks, batch sizes and number of updates for every library."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple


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
    """`config` has the keys that Canter and Stable-Baselines3 share. `unit` env steps are a whole number of rounds."""

    title: str
    algorithm: str
    env: str
    n_envs: int
    hidden_sizes: tuple[int, int]
    config: dict[str, float]
    obs_size: int
    n_outputs: int
    unit: int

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


_PPO = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.01}
_REPLAY = {"learning_rate": 3e-4, "gamma": 0.99, "buffer_size": 1_000_000, "learning_starts": 256, "gradient_steps": 1}

WORKLOADS = {
    "ppo": Workload(
        "PPO CartPole",
        "ppo",
        "CartPole-v1",
        n_envs=8,
        hidden_sizes=(64, 64),
        config=_PPO | {"n_steps": 128, "n_epochs": 4, "batch_size": 256},
        obs_size=4,
        n_outputs=2,
        unit=4096,
    ),
    "dqn": Workload(
        "DQN CartPole",
        "dqn",
        "CartPole-v1",
        n_envs=1,
        hidden_sizes=(64, 64),
        config=_REPLAY | {"train_freq": 4, "batch_size": 64, "target_update_interval": 1000},
        obs_size=4,
        n_outputs=2,
        unit=1024,
    ),
    "sac": Workload(
        "SAC Pendulum",
        "sac",
        "Pendulum-v1",
        n_envs=1,
        hidden_sizes=(256, 256),
        config=_REPLAY | {"train_freq": 1, "batch_size": 256},
        obs_size=3,
        n_outputs=1,
        unit=100,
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
    ),
}
