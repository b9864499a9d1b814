"""The action for one CartPole observation, from PPO's 64x64 policy, beside Stable-Baselines3's `predict`."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import CORES, Contender, keep_to, print_table, times
from benchmarks.timing import serve_timings, time_in_turns

OBS = np.array([0.01, -0.02, 0.03, 0.04], np.float32)


def canter_calls() -> dict[str, Callable[[], object]]:
    from canter import Trainer

    trainer = Trainer("ppo", "CartPole-v1", {"hidden_sizes": (64, 64)}, progress=False)
    return {"policy.act": partial(trainer.policy().act, OBS), "trainer.predict": partial(trainer.predict, OBS)}


def sb3_calls(n_cores: str) -> dict[str, Callable[[], object]]:
    keep_to(int(n_cores))
    from stable_baselines3 import PPO

    return {"predict": partial(PPO("MlpPolicy", "CartPole-v1", device="cpu").predict, OBS, deterministic=True)}


def main(rounds: int = 3) -> None:
    contenders = {"Canter": Contender("benchmarks.acting", [])}
    contenders |= {f"SB3 on {n}": Contender("benchmarks.acting", [str(n)], is_peer=True) for n in {1, CORES}}
    ours, *peers = time_in_turns(contenders, rounds).values()
    theirs = min((found["predict"] for found in peers), key=lambda figure: figure.median)
    rows = [[f"`{call}`", figure, theirs, times(theirs.median / figure.median)] for call, figure in ours.items()]
    print_table("Acting on one observation, in microseconds", ["Call", "Canter", "SB3's `predict`", "Ratio"], rows)


if __name__ == "__main__":
    serve_timings(sb3_calls(*sys.argv[1:]) if sys.argv[1:] else canter_calls())
