"""How much sooner a policy learns when its critic reads what the policy cannot, all else at the defaults."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy.stats import mannwhitneyu

from benchmarks.harness import print_table
from canter import EvalCallback, LearningWarning, sweep
from canter.envs import JaxEnv

STEPS = {"ppo": 102_400, "sac": 10_000}
SEEDS = {"ppo": range(10), "sac": range(5)}
EVALUATIONS, EPISODES = 10, 64
CRITICS = {"plain": ["sensors"], "privileged": ["sensors", "current"]}


class Boat(JaxEnv):
    """Is paid for its speed east over the ground. It senses its heading, rate of turn and speed through the water.

    Each episode has its own current, which carries the boat along and twists it, and which no sensor shows.
    """

    observation_space = spaces.Dict(sensors=spaces.Box(-2, 2, (4,)), current=spaces.Box(-2, 2, (2,)))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 200

    def reset(self, key: jax.Array) -> Any:
        heading_key, current_key = jax.random.split(key)
        heading = jax.random.uniform(heading_key, minval=-np.pi, maxval=np.pi)
        state = heading, jnp.float32(0), jnp.float32(0), jax.random.uniform(current_key, (2,), minval=-2, maxval=2)
        return state, self.observe(*state)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        (heading, turn, speed, current), (throttle, rudder) = state, action
        turn += 0.2 * (rudder + 0.2 * current[1] - turn)
        speed += 0.2 * (throttle - speed)
        heading += 0.2 * turn
        state = heading, turn, speed, current
        return state, self.observe(*state), speed * jnp.cos(heading) + current[0], False, False

    def observe(self, heading: jax.Array, turn: jax.Array, speed: jax.Array, current: jax.Array) -> Any:
        return {"sensors": jnp.stack([jnp.cos(heading), jnp.sin(heading), turn, speed]), "current": current}


def curves(algorithm: str, critic: list[str]) -> np.ndarray:
    """`[seed, evaluation]`: the deterministic policy's mean return, always on the same starts and currents."""
    watching: list[EvalCallback] = []

    def watch() -> EvalCallback:
        watching.append(EvalCallback(STEPS[algorithm] // EVALUATIONS, n_episodes=EPISODES, seed=10_000))
        return watching[-1]

    config = {"actor_obs": ["sensors"], "critic_obs": critic, "total_timesteps": STEPS[algorithm]}
    with warnings.catch_warnings(action="ignore", category=LearningWarning):  # Currents drown the training returns.
        sweep(algorithm, Boat(), config, seeds=SEEDS[algorithm], callbacks=watch, progress=False)
    return np.array([[result.mean_reward for _, result in x.history] for x in watching if x.history])


def main(rounds: int = 3) -> None:
    rows = []
    for algorithm, steps in STEPS.items():
        found = {name: curves(algorithm, critic) for name, critic in CRITICS.items()}
        p = mannwhitneyu(*(returns.mean(axis=1) for returns in found.values())).pvalue
        for name, returns in found.items():
            medians = (f"{x:z.0f}" for x in np.median(returns, axis=0)[1::2])
            rows.append([f"`{algorithm}`", f"{steps:,}", name, *medians, f"{p:.2g}" * (name == "privileged")])
    header = ["Algorithm", "Steps", "Critic", "After 20%", "40%", "60%", "80%", "100%", "p"]
    print_table("Median return over the seeds", header, rows)
