"""PPO on simulators that are made for a GPU, beside the speed of the simulator alone."""

import time
from functools import partial
from statistics import median

import jax

from benchmarks.gpu.primitives import pytorch
from benchmarks.gpu.rows import Rows, Values, need
from benchmarks.gpu.timing import Timed, microseconds, platform_of
from canter import Trainer


def bare_playground(name: str, n_envs: int, n_steps: int) -> float:
    """Steps a second under random actions, with no policy and no reset."""
    from mujoco_playground import registry

    env, key = registry.load(name, config_overrides={"impl": "jax"}), jax.random.PRNGKey(0)
    state = jax.jit(jax.vmap(env.reset))(jax.random.split(key, n_envs))
    actions = jax.random.uniform(key, (n_steps, n_envs, env.action_size), minval=-1)
    play = jax.jit(partial(jax.lax.scan, lambda state, action: (jax.vmap(env.step)(state, action), None)))
    jax.block_until_ready(play(state, actions))
    started = time.perf_counter()
    jax.block_until_ready(play(state, actions))
    return n_envs * n_steps / (time.perf_counter() - started)


def playground(rows: Rows) -> None:
    need("mujoco_playground")

    def trained(name: str) -> Values:
        config = {"n_envs": 4, "n_steps": 64} if rows.tiny else {}
        make = partial(Trainer, "ppo", f"playground/{name}", config, device=rows.device, progress=False)
        timed = Timed(make, 0.01 if rows.tiny else 3.0)
        row, n_envs = timed.row(3), timed.trainer.config["n_envs"]
        return {"Envs": n_envs, "The simulator alone": bare_playground(name, n_envs, 4 if rows.tiny else 200), **row}

    names = ["CartpoleBalance"] if rows.tiny else ["CartpoleBalance", "CheetahRun"]
    rows.measure({name: partial(trained, name) for name in names})


def tensors(rows: Rows) -> None:
    torch = pytorch(rows)
    from benchmarks.gpu.tensors import CartPoles

    def trained(n_envs: int) -> Values:
        bare, actions = CartPoles(n_envs, rows.device), torch.rand(n_envs, 1, device=rows.device) - 0.5
        bare.reset()
        calls = {"step": partial(bare.step, actions)}
        step = median(microseconds(calls, lambda result: result[1].cpu(), 1 if rows.tiny else 100)["step"])
        make = partial(Trainer, "ppo", CartPoles(n_envs, rows.device), progress=False)
        timed = Timed(make, 0.01 if rows.tiny else 2.0)
        return {"Trains on": platform_of(timed.trainer), "The simulator alone": 1e6 * n_envs / step, **timed.row(3)}

    rows.measure({f"{n:,} CartPoles": partial(trained, n) for n in ([16] if rows.tiny else [4_096, 256])})
