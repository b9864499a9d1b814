"""PPO's time to solve LunarLander, a Python env: Canter's defaults, beside peers with RL Zoo's tuned settings."""

import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from benchmarks.harness import Contender, keep_to, number, print_table, times, with_env_packages

ENV, SCORE, MOST_STEPS = "LunarLander-v3", 200, 2_000_000
ZOO_ENVS = 16
ZOO_SETTINGS = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}

IsSolved = Callable[[int, float], bool]
"""Takes the steps so far, and the mean return of the last 100 episodes of training."""


def canter(seed: int, most_steps: int, is_solved: IsSolved) -> None:
    os.environ["CANTER_CACHE_DIR"] = ""
    from canter import Callback, Trainer

    class Watch(Callback):
        every = 2048

        def on_step(self, trainer, metrics) -> None:
            if is_solved(trainer.num_timesteps, metrics["mean_reward"]):
                trainer.stop()

    with (
        tempfile.TemporaryDirectory() as folder,
        Trainer("ppo", ENV, seed=seed, callbacks=Watch(), log_dir=folder, progress=False) as trainer,
    ):
        trainer.train(most_steps)


def peer(package: str, seed: int, most_steps: int, is_solved: IsSolved) -> None:
    keep_to(1)  # Networks this small are slower on more.
    import gymnasium
    from stable_baselines3.common.env_util import make_vec_env

    def goes_on(*_: object) -> bool:
        if model.num_timesteps % 2048 or not model.ep_info_buffer:
            return True
        return not is_solved(model.num_timesteps, statistics.fmean(episode["r"] for episode in model.ep_info_buffer))

    # Given an id, it sets a render mode, in which LunarLander also simulates its exhaust and is several times slower.
    envs = make_vec_env(partial(gymnasium.make, ENV), ZOO_ENVS, seed=seed)
    model = importlib.import_module(package).PPO("MlpPolicy", envs, seed=seed, device="cpu", **ZOO_SETTINGS)
    model.learn(most_steps, goes_on)


LIBRARIES = {"Canter": canter, "SBX": partial(peer, "sbx"), "Stable-Baselines3": partial(peer, "stable_baselines3")}


def timed_run(library: str, seed: int, most_steps: int = MOST_STEPS) -> dict[str, float]:
    """The clock runs from before the library's import, with nothing cached."""
    found, start = {}, time.perf_counter()

    def is_solved(steps: int, mean_return: float) -> bool:
        found.update(seconds=time.perf_counter() - start, steps=steps, solved=bool(mean_return >= SCORE))
        return found["solved"]

    LIBRARIES[library](seed, most_steps, is_solved)
    return found


def main(rounds: int = 3, most_steps: int = MOST_STEPS) -> None:
    """A round is a seed. A run that never gets there counts with the time at which it was given up."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in LIBRARIES}
    for seed in range(rounds):
        for name, found in runs.items():
            arguments = [name, str(seed), str(most_steps)]
            with Contender("benchmarks.score", arguments, name != "Canter", with_env_packages()).running() as (run, _):
                found.append(run)
                print(f"{name}, seed {seed}: {run}", file=sys.stderr, flush=True)

    def median(name: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[name])

    rows = [
        [
            name,
            "its defaults" if name == "Canter" else "tuned by RL Zoo",
            ", ".join("over " * (not run["solved"]) + f"{run['seconds']:.0f}" for run in found),
            number(median(name, "steps")),
            times(median(name, "seconds") / median("Canter", "seconds")),
        ]
        for name, found in runs.items()
    ]
    header = ["Library", "Settings", "Seconds, for each seed", "Median env steps", "Median time over Canter's"]
    print_table(f"PPO on {ENV}, from import to a mean return of {SCORE}", header, rows)


if __name__ == "__main__":
    print(json.dumps(timed_run(sys.argv[1], *map(int, sys.argv[2:]))), flush=True)
