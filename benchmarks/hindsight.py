"""Success in goal envs with and without hindsight replay, on the defaults."""

import sys
import warnings
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from benchmarks.harness import ENV_PACKAGES, print_table
from canter import LearningWarning, Trainer
from canter.envs import JaxEnv

EPISODES, FIRST_SEED = 100, 1_000_000


class BitFlipping(JaxEnv):
    """Each action flips one bit. A step costs 1 until the bits are the goal's, and there are as many steps as bits."""

    key_impl = "philox4x32"

    def __init__(self, n_bits: int = 15) -> None:
        self.max_episode_steps, self.action_space = n_bits, spaces.Discrete(n_bits)
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(n_bits) for name in names})

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.max_episode_steps)).astype(jnp.int8)
        obs = {"observation": bits, "achieved_goal": bits, "desired_goal": goal}
        return obs, obs

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        bits, goal = state["observation"].at[action].set(1 - state["observation"][action]), state["desired_goal"]
        obs = state | {"observation": bits, "achieved_goal": bits}
        return obs, obs, self.compute_reward(bits, goal, {}), self.compute_terminated(bits, goal, {}), False


class Task(NamedTuple):
    """An episode succeeds if its last step's info has a true `success_key`; or with none, if it terminates."""

    algorithm: str
    env: Any
    steps: int
    success_key: str | None


TASKS = {
    "flipping 15 bits": Task("dqn", BitFlipping, 100_000, None),
    "PointMaze_UMaze-v3": Task("sac", "gymnasium_robotics:PointMaze_UMaze-v3", 50_000, "success"),
}


def success_rate(trainer: Trainer, task: Task) -> float:
    """Of the deterministic policy, in episodes that training has not seen."""
    if task.success_key is None:
        env = task.env()
        keys = jax.random.split(jax.random.key(FIRST_SEED), EPISODES)
        (state, obs), met = jax.vmap(env.reset)(keys), np.zeros(EPISODES, bool)
        for _ in range(env.max_episode_steps):
            state, obs, _, terminated, _ = jax.vmap(env.step)(keys, state, trainer.predict(jax.device_get(obs)))
            met |= np.asarray(terminated)
        return float(met.mean())
    with gymnasium.make(task.env) as env:
        successes = 0
        for episode in range(EPISODES):
            (obs, info), ended = env.reset(seed=FIRST_SEED + episode), False
            while not ended:
                obs, _, terminated, truncated, info = env.step(trainer.predict(obs))
                ended = terminated or truncated
            successes += bool(info[task.success_key])
    return successes / EPISODES


def measure(task: Task, config: dict[str, Any], seed: int) -> str:
    with Trainer(task.algorithm, task.env, config, seed, progress=False) as trainer:
        with warnings.catch_warnings(action="ignore", category=LearningWarning):
            trainer.train(task.steps)
        return f"{success_rate(trainer, task):.0%}"


def main(rounds: int = 3) -> None:
    sys.path.append(str(ENV_PACKAGES))
    rows = []
    for name, task in TASKS.items():
        rates = (
            ", ".join(measure(task, keys, seed) for seed in range(rounds)) for keys in ({}, {"hindsight_goals": 0})
        )
        rows.append([name, f"`{task.algorithm}`", f"{task.steps:,}", *rates])
    print_table("Success, for each seed", ["Task", "Algorithm", "Steps", "Defaults", "`hindsight_goals=0`"], rows)
