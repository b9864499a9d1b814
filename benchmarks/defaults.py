"""Canter's recorded scores, beside those of Stable-Baselines3's defaults and RL Zoo's tuned settings."""

import json
import runpy
import sys

from benchmarks.harness import ROOT, Contender, print_table, with_env_packages

# Scores and steps from RL Baselines3 Zoo's benchmark.md: one run each, on plain envs, some of older versions.
ZOO = {
    "ppo": {
        "CartPole-v1": "500 in 100k",
        "Pendulum-v1": "-172 in 100k",
        "MountainCar-v0": "-110 in 1M",
        "MountainCarContinuous-v0": "88 in 20k",
        "LunarLander-v3": "242 in 1M",
        "HalfCheetah-v5": "5,819 in 1M",
        "Hopper-v5": "2,410 in 1M",
    },
    "dqn": {"CartPole-v1": "500 in 50k", "MountainCar-v0": "-101 in 120k", "LunarLander-v3": "154 in 100k"},
    "sac": {"Pendulum-v1": "-157 in 20k", "MountainCarContinuous-v0": "95 in 50k", "HalfCheetah-v5": "9,535 in 1M"},
}
KEPT = ROOT / "runs" / "defaults"


def stable_baselines(algorithm: str, env_id: str, is_raw: bool, steps: int, episodes: int, seed: int) -> float:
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
    environment, rows = with_env_packages() | {"OMP_NUM_THREADS": "1"}, []
    for name, tuned in ZOO.items():
        for task, record in zip(TASKS[name], read_record(name), strict=True):
            if not (path := KEPT / f"{name}-{task.env}.json").exists():
                arguments = [json.dumps([name, task.env, task.raw, task.steps, task.episodes, 0])]
                with Contender("benchmarks.defaults", arguments, True, environment).running() as (found, _):
                    path.write_text(json.dumps(found))
            figures = task.steps, record.mean, json.loads(path.read_text())["score"]
            rows.append([f"`{name}`", task.title, *(f"{round(x):,}" for x in figures), tuned[task.env]])
    print_table(
        "Mean return", ["Algorithm", "Env", "Steps", "Canter's defaults", "SB3's defaults", "RL Zoo, tuned"], rows
    )


if __name__ == "__main__":
    print(json.dumps({"score": stable_baselines(*json.loads(sys.argv[1]))}), flush=True)
