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
TRAINED = (
    ("ppo", "CartPole-v1"),
    ("ppo", "MountainCar-v0"),
    ("a2c", "Acrobot-v1"),
    ("dqn", "Acrobot-v1"),
    ("sac", "Pendulum-v1"),
)


def cause(algorithm, env, block):
    """The first reason why it is refused, if it is."""
    try:
        canter.Trainer(algorithm, env.replace("CarRacing-v0", "CarRacing-v3"), block).close()
    except canter.InvalidHyperparameter as error:
        return str(error).split("\n- ")[1].partition(":")[0]
    return "loads"


def main(folder):
    files = {name: read_config(folder / f"{name}.yml") for name in ALGORITHMS}
    rows = []
    for name, file in files.items():
        found = collections.Counter(cause(name, env, block) for env, block in file.items() if env.startswith(ENVS))
        rows.append([name, str(found.pop("loads", 0)), ", ".join(f"{key}: {n}" for key, n in found.items())])
    print_table("Blocks", ["Algorithm", "Load", "Refused"], rows)
    rows = []
    for name, env in TRAINED:
        members = canter.sweep(name, env, files[name], seeds=range(3))
        rows.append([name, env, ", ".join(f"{x.trainer.evaluate(50).mean_reward:.0f}" for x in members)])
    print_table("Scores", ["Algorithm", "Env", "Seeds 0 to 2"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
