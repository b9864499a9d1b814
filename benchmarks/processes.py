"""Whole processes, from start to exit."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import PEERS_PYTHON, Figure, print_table, times

SB3_WITH_ZOO_SETTINGS = """
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
model = PPO(
    "MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), n_steps=32, batch_size=256, n_epochs=20, gamma=0.98,
    gae_lambda=0.8, learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left, seed=0,
).learn(100_000)
model.save("model")
print("Evaluated return:", evaluate_policy(model, make_vec_env("CartPole-v1", 16, seed=1), 20)[0])
"""
ZOO_SETTINGS = [
    "n_steps=32",
    "batch_size=256",
    "n_epochs=20",
    "gamma=0.98",
    "gae_lambda=0.8",
    "learning_rate={start: 1e-3, end: 0}",
    "clip_range={start: 0.2, end: 0}",
    # What the Zoo leaves to Stable-Baselines3's defaults.
    "normalize_obs=false",
    "normalize_reward=false",
    "held_noise_share=null",
    "advantage_scope=minibatch",
]
CANTER = str(Path(sys.executable).with_name("canter"))


def seconds(command: list[str], folder: str) -> float:
    """Runs in `folder`, which also holds the compile cache. A run that evaluates must have solved CartPole."""
    environment, start = os.environ | {"CANTER_CACHE_DIR": f"{folder}/cache"}, time.perf_counter()
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout
    elapsed = time.perf_counter() - start
    if (score := re.search(r"Evaluated return: ([\d.]+)", output)) and float(score[1]) < 475:
        raise RuntimeError(f"{command[0]} did not solve CartPole: {output}")
    return elapsed


def main(rounds: int = 3) -> None:
    defaults = [CANTER, "train", "ppo", "CartPole-v1"]
    variants = {"its defaults": defaults, "RL Zoo's settings": [*defaults, *(f"--set={key}" for key in ZOO_SETTINGS)]}
    taken: dict[object, list[float]] = {}
    for _ in range(rounds):
        for name, command in variants.items():
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "warm"):
                    taken.setdefault((name, cache), []).append(seconds(command, folder))
        with tempfile.TemporaryDirectory() as folder:
            taken.setdefault("SB3", []).append(seconds([str(PEERS_PYTHON), "-c", SB3_WITH_ZOO_SETTINGS], folder))
    sb3 = Figure(taken.pop("SB3"))
    ours = {f"{name}, {cache} cache": Figure(values) for (name, cache), values in taken.items()}
    rows = [[name, figure, sb3, times(sb3.median / figure.median)] for name, figure in ours.items()]
    print_table("A solved CartPole, in seconds for the whole process", ["Canter with", "Canter", "SB3", "Ratio"], rows)
