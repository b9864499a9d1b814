"""`self_play` with its defaults, against random play. Its record has the scripted opponents."""

from benchmarks.harness import print_table
from canter import Trainer
from canter.validation.tasks import CONNECT_FOUR, TIC_TAC_TOE, Task

GAMES = 1000


def rates(task: Task, seed: int) -> tuple[float, float, float]:
    with Trainer("self_play", task.env, seed=seed, preset=False, progress=False) as trainer:
        trainer.train(task.steps)
        result = trainer.evaluate(GAMES, opponent="random")
    return result.win_rate, result.draw_rate, result.loss_rate


def main(rounds: int = 3) -> None:
    rows = []
    for task in (TIC_TAC_TOE, CONNECT_FOUR):
        outcomes = zip(*(rates(task, seed) for seed in range(rounds)), strict=True)
        rows.append([f"`{task.env}`", f"{task.steps:,}", *(", ".join(f"{x:.1%}" for x in xs) for xs in outcomes)])
    print_table("Against random play, for each seed", ["Game", "Moves of training", "Won", "Drawn", "Lost"], rows)
