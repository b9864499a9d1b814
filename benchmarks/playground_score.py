"""How soon PPO's defaults score on MuJoCo Playground's CartpoleBalance, and whether they keep the score."""

from benchmarks.harness import number, print_table
from benchmarks.playground import NAME
from canter import EvalCallback, Trainer

GOAL, STEPS, EVALUATE_EVERY, EPISODES = 950, 10_000_000, 250_000, 16


def score(seed: int) -> list[str]:
    """It trains to the end, since a policy that has reached the goal may lose it again."""
    watching = EvalCallback(EVALUATE_EVERY, n_episodes=EPISODES)
    options = {"callbacks": watching, "device": "cpu", "progress": False}
    with Trainer("ppo", f"playground/{NAME}", {"total_timesteps": STEPS}, seed, **options) as trainer:
        trainer.train()
        last = trainer.evaluate(EPISODES, seed=1).mean_reward
    reached = [step for step, result in watching.history if result.mean_reward >= GOAL]
    later = [result.mean_reward for step, result in watching.history if reached and step >= reached[0]]
    found = [f"{reached[0]:,}", f"{len(reached)} of {len(later)}", number(min(later))] if reached else ["-"] * 3
    return [str(seed), *found, number(last)]


def main(rounds: int = 3) -> None:
    header = ["Seed", f"First step at {GOAL}", f"Later evaluations at {GOAL}", "Lowest of those", "Final return"]
    print_table(f"{NAME}, {STEPS:,} steps", header, map(score, range(rounds)))
