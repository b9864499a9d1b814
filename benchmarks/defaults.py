"""Canter's recorded scores, beside those of Stable-Baselines3's defaults and RL Zoo's tuned settings."""

import json
import os
import runpy
import sys

from benchmarks.harness import ROOT, Contender, keep_to, print_table
from benchmarks.score import BOX2D

# From RL Baselines3 Zoo's benchmark.md, on the plain envs. Its MuJoCo envs are older versions.
ZOO = {
    "ppo": {"CartPole-v1": 500, "Pendulum-v1": -172, "MountainCar-v0": -110, "MountainCarContinuous-v0": 88}
    | {"LunarLander-v3": 242, "HalfCheetah-v5": 5819, "Hopper-v5": 2410},
    "dqn": {"CartPole-v1": 500, "MountainCar-v0": -101, "LunarLander-v3": 154},
    "sac": {"Pendulum-v1": -157, "MountainCarContinuous-v0": 95},
}
KEPT = ROOT / "runs" / "defaults"


def stable_baselines(algorithm: str, env_id: str, is_raw: bool, steps: int, episodes: int, seed: int) -> float:
    keep_to(1)
    import gymnasium
    import stable_baselines3
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    raw = runpy.run_path(str(ROOT / "src" / "canter" / "validation" / "raw.py"))  # The peers have no Canter.
    make = raw["RawUnits"] if is_raw else gymnasium.make
    model = getattr(stable_baselines3, algorithm.upper())("MlpPolicy", make(env_id), seed=seed, device="cpu")
    model.learn(steps)
    (env := Monitor(make(env_id))).reset(seed=1_000_000 + seed)
    return float(evaluate_policy(model, env, episodes)[0]) / (raw["REWARD_FACTOR"] if is_raw else 1)


def main(rounds: int = 3) -> None:
    """One seed of Stable-Baselines3 takes over an hour for all rows, so there is one, and its scores are kept."""
    from canter.runs.status import read_record
    from canter.validation.tasks import TASKS

    KEPT.mkdir(parents=True, exist_ok=True)
    environment, rows = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BOX2D)]))}, []
    for name, tuned in ZOO.items():
        for task, record in zip(TASKS[name], read_record(name), strict=False):
            if not (path := KEPT / f"{name}-{task.env}.json").exists():
                arguments = [json.dumps([name, task.env, task.raw, task.steps, task.episodes, 0])]
                with Contender("benchmarks.defaults", arguments, True, environment).running() as (found, _):
                    path.write_text(json.dumps(found))
            scores = record.mean, json.loads(path.read_text())["score"], tuned.get(task.env)
            rows.append([name, task.title, f"{task.steps:,}", *("" if x is None else f"{round(x):,}" for x in scores)])
    print_table("Defaults", ["Algorithm", "Env", "Steps", "Canter's defaults", "SB3's defaults", "RL Zoo, tuned"], rows)


if __name__ == "__main__":
    print(json.dumps({"score": stable_baselines(*json.loads(sys.argv[1]))}), flush=True)
