"""How many of RL Zoo's blocks load, and what a few of them score.

python -m benchmarks.zoo FOLDER, where FOLDER is `rl_zoo3/hyperparams` from the rl_zoo3 wheel. It needs Box2D.
"""

import collections
import sys
from pathlib import Path

import canter
from benchmarks.harness import print_table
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


def main(folder):
    files = {name: read_config(folder / f"{name}.yml") for name in ALGORITHMS}
    rows = []
    for name, file in files.items():
        found = collections.Counter(cause(name, env, block) for env, block in file.items() if env.startswith(ENVS))
        rows.append([name, str(found.pop("loads", 0)), ", ".join(f"{key}: {n}" for key, n in found.items())])
    print_table("Blocks", ["Algorithm", "Load", "Refused"], rows)
    rows = []
    for name, env, n_seeds, theirs in TRAINED:
        rows.append([name, env, ", ".join(score(name, env, files[name], seed) for seed in range(n_seeds)), theirs])
        print(*rows[-1], file=sys.stderr)
    print_table("Scores", ["Algorithm", "Env", "Canter, from seed 0 on", "RL Zoo"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
