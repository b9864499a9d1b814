"""Final scores of Canter's defaults, from its records, beside Stable-Baselines3's defaults and RL Zoo's tuned settings."""

import json
import runpy
import os
import statistics
import sys

from benchmarks.harness import ROOT, Contender, keep_to, print_table
from benchmarks.score import BOX2D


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


if __name__ == "__main__":
    print(json.dumps({"score": stable_baselines(*json.loads(sys.argv[1]))}), flush=True)
