"""The estimators on the CPU, beside rlox, rlax and Stable-Baselines3: `python -m benchmarks.estimators`.

Each peer gets its arrays ready in its own layout, and one `done` flag where Canter reads two flags and the next values.
Peers run in their own environment, so this module imports a library only inside its contender.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import Contender, number, print_table, times
from benchmarks.timing import serve_timings, time_in_turns

GAMMA, LAM = 0.99, 0.95
Shape = tuple[int, int]
Call = Callable[[], object]
# [time, envs]
SHAPES = [(32_768, 1), (128, 8), (2_048, 64), (128, 4_096)]
# Float arrays read and written. Each also reads two flags.
ESTIMATORS = {"gae": (3, 2), "td_lambda": (2, 1), "vtrace": (4, 2), "retrace": (4, 2)}


def trajectory(shape: Shape, n_reals: int) -> list[np.ndarray]:
    """Float32 arrays, then terminated and truncated."""
    rng = np.random.default_rng(0)
    return [*rng.standard_normal((n_reals, *shape), np.float32), *(rng.random((2, *shape)) < 0.005)]


def bytes_moved(name: str, shape: Shape) -> int:
    return (4 * sum(ESTIMATORS[name]) + 2) * shape[0] * shape[1]


def label(shape: Shape) -> str:
    return f"{shape[0]:,} x {shape[1]:,}"


def canter_calls(shape: Shape) -> dict[str, Call]:
    import canter

    calls = {}
    for name, (n_reals, _) in ESTIMATORS.items():
        calls[name] = partial(getattr(canter, f"compute_{name}"), *trajectory(shape, n_reals), gamma=GAMMA)
        # A copy reads and writes each byte, so half as many move the same amount.
        calls[f"{name} copy"] = partial(np.copyto, *np.ones((2, bytes_moved(name, shape) // 2), np.uint8))
    return calls


def rlox_calls(shape: Shape) -> dict[str, Call]:
    import rlox

    rewards, values, terminated, truncated = (x.T.ravel() for x in trajectory(shape, 2))
    single = [rewards, values, (terminated | truncated).astype(np.float32), np.zeros(shape[1], np.float32)]
    double = [x.astype(np.float64) for x in single]
    calls = {
        "gae f32": partial(rlox.compute_gae_batched_f32, *single, shape[0], GAMMA, LAM),
        "gae f64": partial(rlox.compute_gae_batched, *double, shape[0], GAMMA, LAM),
    }
    if shape[1] == 1:
        calls["gae one env"] = partial(rlox.compute_gae, *double[:3], 0.0, GAMMA, LAM)
    return calls


def rlax_calls(shape: Shape) -> dict[str, Call]:
    import jax
    import rlax

    @jax.jit
    @partial(jax.vmap, in_axes=1, out_axes=1)
    def gae(rewards, values, dones):
        advantages = rlax.truncated_generalized_advantage_estimation(rewards, GAMMA * (1.0 - dones), LAM, values)
        return advantages, advantages + values[:-1]

    rewards, values, terminated, truncated = trajectory(shape, 2)
    arrays = jax.device_put((rewards, np.concatenate([values, values[-1:]]), terminated | truncated))
    return {"gae": lambda: jax.block_until_ready(gae(*arrays))}


def sb3_calls(shape: Shape) -> dict[str, Call]:
    import torch
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    buffer = RolloutBuffer(shape[0], Discrete(2), Discrete(2), "cpu", gae_lambda=LAM, gamma=GAMMA, n_envs=shape[1])
    buffer.rewards[:], buffer.values[:], terminated, truncated = trajectory(shape, 2)
    buffer.episode_starts[:] = terminated | truncated
    return {"gae": partial(buffer.compute_returns_and_advantage, torch.zeros(shape[1]), terminated[-1])}


CALLS = {"Canter": canter_calls, "rlox": rlox_calls, "rlax": rlax_calls, "SB3": sb3_calls}


def main(rounds: int = 3) -> None:
    contenders = {name: Contender("benchmarks.estimators", [name], is_peer=name != "Canter") for name in CALLS}
    contenders["rlox, one thread"] = Contender("benchmarks.estimators", ["rlox"], True, {"RAYON_NUM_THREADS": "1"})
    found, beside_peers, beside_copy = time_in_turns(contenders, rounds), [], []
    for shape in SHAPES:
        ours, best = found["Canter"][f"{label(shape)} gae"], []
        for peer in ("rlox", "rlax", "SB3"):
            runs = [figures for name, figures in found.items() if name.startswith(peer)]
            ways = [figure for run in runs for key, figure in run.items() if key.startswith(f"{label(shape)} ")]
            best.append(min(ways, key=lambda figure: figure.median))
        ratio = min(figure.median for figure in best) / ours.median
        beside_peers.append([f"GAE, {label(shape)}", ours, *best, times(ratio)])
    for name in ESTIMATORS:
        for shape in SHAPES:
            ours, copy = (found["Canter"][f"{label(shape)} {key}"] for key in (name, f"{name} copy"))
            speeds = [number(bytes_moved(name, shape) / figure.median / 1e3) for figure in (ours, copy)]
            beside_copy.append([f"{name}, {label(shape)}", *speeds, f"{copy.median / ours.median:.0%}"])
    header = ["Work", "Canter", "rlox", "rlax", "SB3", "Against the best peer"]
    print_table("GAE on the CPU, in microseconds per call", header, beside_peers)
    header = ["Work", "GB/s", "A plain copy's GB/s", "Share of the copy's speed"]
    print_table("Estimators beside a copy of as many bytes", header, beside_copy)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve_timings(
            {f"{label(shape)} {key}": call for shape in SHAPES for key, call in CALLS[sys.argv[1]](shape).items()}
        )
    else:
        main()
