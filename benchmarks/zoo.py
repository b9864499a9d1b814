"""How many of RL Zoo's blocks load, and what a few of them score."""

import collections
import sys

import canter
from benchmarks.harness import ENV_PACKAGES, print_table
from canter.config.files import read_config

ALGORITHMS = ("ppo", "a2c", "dqn", "sac", "td3", "tqc")
ENVS = ("CartPole", "Pendulum", "MountainCar", "Acrobot", "LunarLander", "BipedalWalker", "CarRacing")
# Each with its number of seeds, and its score in the Zoo's benchmark.md, which is of one run.
TRAINED = (
    ("ppo", "CartPole-v1", 3, 500),
    ("ppo", "MountainCar-v0", 3, -110),
    ("a2c", "Acrobot-v1", 3, -83),
    ("sac", "Pendulum-v1", 1, -157),
    ("dqn", "Acrobot-v1", 1, -77),
)


def cause(algorithm, env, block):
    """The first reason why it is refused, if it is."""
    try:
        canter.Trainer(algorithm, env.replace("CarRacing-v0", "CarRacing-v3"), block).close()
    except canter.InvalidHyperparameter as error:
        return str(error).split("\n- ")[1].partition(":")[0]
    return "loads"


def score(algorithm, env, file, seed):
    with canter.Trainer(algorithm, env, file, seed) as trainer:
        trainer.train()
        return f"{trainer.evaluate(100).mean_reward:.0f}"


def main(rounds=3):
    sys.path.append(str(ENV_PACKAGES))
    folder = ENV_PACKAGES / "rl_zoo3" / "hyperparams"
    files = {name: read_config(folder / f"{name}.yml") for name in ALGORITHMS}
    rows = []
    for name, file in files.items():
        found = collections.Counter(cause(name, env, block) for env, block in file.items() if env.startswith(ENVS))
        rows.append([name, str(found.pop("loads", 0)), ", ".join(f"{key}: {n}" for key, n in found.items())])
    print_table(
        "Configs for the classic control and Box2D envs", ["Algorithm", "Load", "Refused, by first cause"], rows
    )
    rows = []
    for name, env, n_seeds, theirs in TRAINED:
        rows.append([name, env, ", ".join(score(name, env, files[name], seed) for seed in range(n_seeds)), theirs])
        print(*rows[-1], file=sys.stderr)
    print_table("Mean return", ["Algorithm", "Env", "Canter, for each seed", "RL Zoo's one run"], rows)
