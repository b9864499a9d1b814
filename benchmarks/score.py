"""PPO's time to solve LunarLander, a Python env: Canter's defaults, beside Stable-Baselines3 with RL Zoo's settings."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

from benchmarks.harness import ROOT, Contender, Figure, keep_to, print_table, times

ENV, SCORE, MOST_STEPS = "LunarLander-v3", 200, 2_000_000
ZOO_ENVS = 16
ZOO_SETTINGS = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
# The Makefile installs it there, for both sides.
BOX2D = ROOT / ".venv-peers" / "box2d"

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


def stable_baselines(seed: int, most_steps: int, is_solved: IsSolved) -> None:
    keep_to(1)  # Networks this small are slower on more.
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def goes_on(*_: object) -> bool:
        if model.num_timesteps % 2048 or not model.ep_info_buffer:
            return True
        return not is_solved(model.num_timesteps, statistics.fmean(episode["r"] for episode in model.ep_info_buffer))

    model = PPO("MlpPolicy", make_vec_env(ENV, ZOO_ENVS, seed=seed), seed=seed, device="cpu", **ZOO_SETTINGS)
    model.learn(most_steps, goes_on)


LIBRARIES = {"Canter": canter, "SB3": stable_baselines}


def timed_run(library: str, seed: int, most_steps: int = MOST_STEPS) -> dict[str, float]:
    """The clock runs from before the library's import, with nothing cached."""
    found, start = {}, time.perf_counter()

    def is_solved(steps: int, mean_return: float) -> bool:
        found.setdefault("startup", time.perf_counter() - start)
        found.update(seconds=time.perf_counter() - start, steps=steps, solved=bool(mean_return >= SCORE))
        return found["solved"]

    LIBRARIES[library](seed, most_steps, is_solved)
    return found


def main(rounds: int = 3, most_steps: int = MOST_STEPS) -> None:
    """A round is a seed. A run that never gets there counts with the time at which it was given up."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in LIBRARIES}
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BOX2D)]))}
    for seed in range(rounds):
        for name, found in runs.items():
            arguments = [name, str(seed), str(most_steps)]
            with Contender("benchmarks.score", arguments, name != "Canter", environment).running() as (run, _):
                found.append(run)
    rows, seconds = [], {}
    for name, found in runs.items():
        seconds[name], startup, steps = (Figure([run[key] for run in found]) for key in ("seconds", "startup", "steps"))
        rows.append([name, seconds[name], startup, steps, f"{sum(run['solved'] for run in found)} of {rounds}"])
    for row, name in zip(rows, runs, strict=True):
        row.append(times(seconds["SB3"].median / seconds[name].median))
    header = ["Library", "Seconds", "of which starting", "Env steps", "Seeds that got there", "Against SB3"]
    print_table(f"PPO on {ENV}, to a mean return of {SCORE}", header, rows)


if __name__ == "__main__":
    print(json.dumps(timed_run(sys.argv[1], *map(int, sys.argv[2:]))), flush=True)
