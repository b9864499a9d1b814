"""Both sides of simple_tag, trained together by `mappo`, each beside its untrained self."""

from benchmarks.harness import print_table
from canter import Trainer
from examples.tag import CONFIG, ENV, EPISODES, OTHER

STEPS = 1_000_000


def returns(seed: int) -> dict[tuple[str, str], list[float]]:
    """By side and opponent: the untrained policy's mean return, and the trained one's. Actions are sampled."""
    with Trainer("mappo", ENV, CONFIG, seed) as untrained, Trainer("mappo", ENV, CONFIG, seed) as trained:
        trained.train(STEPS)
        return {
            (side, f"{name} {other}"): [
                trainer.evaluate(EPISODES, deterministic=False, opponent={other: opponent}).mean_reward
                for trainer in (untrained, trained)
            ]
            for side, other in OTHER.items()
            for name, opponent in (("random", "random"), ("the trained", trained))
        }


def main(rounds: int = 3) -> None:
    seeds = [returns(seed) for seed in range(rounds)]
    rows = [[*match, *(", ".join(f"{x[match][i]:.1f}" for x in seeds) for i in range(2))] for match in seeds[0]]
    print_table("A side's mean return, for each seed", ["Side", "Against", "Untrained", "Trained"], rows)
