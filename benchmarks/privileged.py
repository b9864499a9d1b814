"""How much sooner a policy learns when its critic reads what the policy cannot, all else at the defaults.

`python -m benchmarks.privileged [ALGORITHM]...` trains both kinds of critic on each seed. `--first-seed` gives others.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy.stats import mannwhitneyu

from benchmarks.harness import print_table
from canter import EvalCallback, LearningWarning, Trainer, sweep
from canter.envs import JaxEnv

STEPS = {"ppo": 102_400, "sac": 10_000}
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


def curves(algorithm: str, critic: list[str], seeds: range, folder: Path) -> np.ndarray:
    """`[seed, evaluation]`: the deterministic policy's mean return, always on the same starts and currents."""
    watching: list[EvalCallback] = []

    def watch() -> EvalCallback:
        watching.append(EvalCallback(STEPS[algorithm] // EVALUATIONS, n_episodes=EPISODES, seed=10_000))
        return watching[-1]

    config = {"actor_obs": ["sensors"], "critic_obs": critic, "total_timesteps": STEPS[algorithm]}
    with warnings.catch_warnings(action="ignore", category=LearningWarning):  # Currents drown the training returns.
        sweep(algorithm, Boat(), config, seeds=seeds, callbacks=watch, log_dir=folder, progress=False)
    return np.array([[result.mean_reward for _, result in x.history] for x in watching if x.history])


def exported_inputs(run: Path) -> list[str]:
    """Those of its ONNX model, once that has acted as the policy does on the sensors alone."""
    import onnxruntime

    sensors = np.random.default_rng(0).uniform(-1, 1, (100, 4)).astype(np.float32)
    with Trainer.from_checkpoint(run) as trainer:
        trainer.export(run / "policy.onnx")
        session = onnxruntime.InferenceSession(run / "policy.onnx")
        (actions,) = session.run(None, {"obs.sensors": sensors})
        np.testing.assert_allclose(actions, trainer.predict({"sensors": sensors}), atol=1e-4)
    return [given.name for given in session.get_inputs()]


def compare(algorithm: str, seeds: range) -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = {name: curves(algorithm, critic, seeds, Path(folder, name)) for name, critic in CRITICS.items()}
        inputs = exported_inputs(Path(folder, "privileged", f"seed={seeds[0]}"))
    steps = [f"{STEPS[algorithm] * (i + 1) // EVALUATIONS:,}" for i in range(EVALUATIONS)]
    rows = [[name, *(f"{x:.0f}" for x in np.median(returns, axis=0))] for name, returns in found.items()]
    print_table(f"{algorithm}: the median return after so many steps", ["Critic", *steps], rows)
    plain, privileged = (returns.mean(axis=1) for returns in found.values())
    print(f"Each seed's mean over its curve: plain {np.sort(plain).round()}, privileged {np.sort(privileged).round()}")
    print(f"Two-sided Mann-Whitney p = {mannwhitneyu(plain, privileged).pvalue:.2g}. The export's inputs: {inputs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.privileged")
    parser.add_argument("algorithms", nargs="*", default=list(STEPS), help=f"any of: {', '.join(STEPS)}")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.algorithms:
        compare(name, range(arguments.first_seed, arguments.first_seed + arguments.seeds))
