"""PPO at its defaults on MuJoCo Playground's CartpoleBalance: how fast it collects, and how soon it scores.

`python -m benchmarks.playground speed` or `score [SEEDS]` runs one of the two.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import keep_to, number, print_table, take_turns

NAME, GOAL, STEPS, EVALUATE_EVERY, EPISODES = "CartpoleBalance", 950, 10_000_000, 250_000, 16
STEPS_IN_A_TURN, TURNS_PER_ROUND = 1024, 3  # A turn is longer than an episode, so that it includes the resets.


def bare(device: Any, n_envs: int, name: str = NAME) -> Callable[[], Any]:
    """Playground's own step, vmapped and in a scan, on actions drawn beforehand. It never resets."""
    import jax
    from mujoco_playground import registry

    env, key = registry.load(name, config_overrides={"impl": "jax"}), jax.random.PRNGKey(0)

    def step(state: Any, action: jax.Array) -> tuple[Any, Any]:
        state = jax.vmap(env.step)(state, action)
        return state, (state.obs, state.reward)

    start = jax.jit(jax.vmap(env.reset))(jax.random.split(key, n_envs))
    actions = jax.random.uniform(key, (STEPS_IN_A_TURN, n_envs, env.action_size), minval=-1, maxval=1)
    given = jax.device_put(jax.device_get((start, actions)), device)
    return functools.partial(jax.jit(functools.partial(jax.lax.scan, step)), *given)


def collecting(trainer: Any) -> Callable[[], Any]:
    """The rollout of the Trainer's compiled loop, on its device, without the update."""
    from canter.envs.jax_batch import JaxEnvBatch
    from canter.envs.jax_env import key_from, seed_words
    from canter.training.backend import jit_for
    from canter.training.loops.compiled import collect, start_playing

    learner = trainer._run.learner
    envs, rule = JaxEnvBatch(trainer._run.source.jax_env, learner.algorithm.n_envs), learner.rule

    def rollout(hyper: Any, state: Any, playing: Any) -> Any:
        return collect(envs, rule.spec, rule.behaviour(hyper, state), state.memory, playing, STEPS_IN_A_TURN)

    playing = jit_for(learner.device, lambda words: start_playing(envs, rule.spec, key_from(words))[0])(seed_words(0))
    program = functools.partial(jit_for(learner.device, rollout), learner.hyper, learner.state)
    return functools.partial(program, program(playing)[1])


def speed(rounds: int) -> None:
    import jax

    from canter import Trainer
    from canter.training.jax_internals import own_cpu

    def timed(call: Callable[[], Any]) -> dict[str, float]:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return {"speed": STEPS_IN_A_TURN * n_envs / (time.perf_counter() - start)}

    trainer = Trainer("ppo", f"playground/{NAME}", device="cpu", progress=False)
    n_envs = trainer.config["n_envs"]
    calls = {
        "bare, on XLA's threads": bare(jax.devices("cpu")[0], n_envs),
        "bare, on one thread": bare(own_cpu(1, 0), n_envs),
        "PPO, collecting": collecting(trainer),
    }
    jax.block_until_ready([call() for call in calls.values()])
    found = take_turns({name: functools.partial(timed, x) for name, x in calls.items()}, rounds * TURNS_PER_ROUND)
    best = max(figures["speed"].median for name, figures in found.items() if name.startswith("bare"))
    rows = [[name, figures["speed"], f"{figures['speed'].median / best:.0%}"] for name, figures in found.items()]
    print_table(f"{NAME}, {n_envs} envs", ["", "Steps a second", "Of the bare simulator's best"], rows)


def score(seed: int) -> list[str]:
    """It trains to the end, since a policy that has reached the goal may lose it again."""
    from canter import EvalCallback, Trainer

    start, watching = time.perf_counter(), EvalCallback(EVALUATE_EVERY, n_episodes=EPISODES)
    options = {"callbacks": watching, "device": "cpu", "progress": False}
    with Trainer("ppo", f"playground/{NAME}", {"total_timesteps": STEPS}, seed, **options) as trainer:
        trainer.train()
        last = trainer.evaluate(EPISODES, seed=1).mean_reward
    reached = [step for step, result in watching.history if result.mean_reward >= GOAL]
    later = [result.mean_reward for step, result in watching.history if reached and step >= reached[0]]
    found = [f"{reached[0]:,}", f"{len(reached)} of {len(later)}", number(min(later))] if reached else ["-"] * 3
    return [str(seed), *found, number(last), number(time.perf_counter() - start)]


def main(rounds: int = 3, only: str | None = None) -> None:
    """For the score, `rounds` are seeds."""
    keep_to(2)
    if only != "score":
        speed(rounds)
    if only != "speed":
        header = ["Seed", f"First at {GOAL}", "Evaluations there since", "Lowest since", "Last", "Seconds"]
        print_table(f"{NAME}, {STEPS:,} steps", header, map(score, range(rounds)))


if __name__ == "__main__":
    main(int(sys.argv[2]) if sys.argv[2:] else 3, sys.argv[1] if sys.argv[1:] else None)
