"""How fast PPO collects from MuJoCo Playground's CartpoleBalance, beside the simulator alone."""

import functools
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import print_table, take_turns

NAME = "CartpoleBalance"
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


def main(rounds: int = 3) -> None:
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
    print_table(f"{NAME}, {n_envs} envs", ["Work", "Env steps a second", "Of the bare simulator's best"], rows)
