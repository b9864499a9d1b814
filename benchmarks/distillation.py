"""The teachers behind `distill`'s record, beside what the same student learns from rewards alone in as many steps.

`python -m benchmarks.distillation [WORK]` takes the teachers from the folder that `canter validate distill` kept.
"""

import statistics
import sys
from pathlib import Path

from benchmarks.harness import ROOT, print_table
from canter import Trainer
from canter.runs.status import TaskRecord, read_record
from canter.validation.raw import REWARD_FACTOR
from canter.validation.tasks import TASKS, Task
from canter.validation.teachers import students_env, teacher_of, whole_env

SEEDS, EVALUATION_SEED = 3, 1_000_000


def row(task: Task, record: TaskRecord, work: Path) -> list[str]:
    def score(trainer: Trainer, seed: int = 0) -> float:
        return trainer.evaluate(task.episodes, EVALUATION_SEED + seed * task.episodes).mean_reward / REWARD_FACTOR

    def alone(seed: int) -> float:
        config = {key: record.config[key] for key in ("actor_obs", "hidden_sizes", "lstm_hidden_size")}
        with Trainer("recurrent_ppo", students_env(task), config, seed) as trainer:
            trainer.train(task.steps)
            return score(trainer, seed)

    with Trainer.from_checkpoint(teacher_of(task, work), whole_env(task)) as teacher:
        figures = [score(teacher), record.mean, *record.ablations.values()]
    alones = [alone(seed) for seed in range(SEEDS)]
    seeds = " / ".join(f"{x:,.0f}" for x in alones)
    return [task.env, *(f"{x:,.0f}" for x in figures), f"{statistics.fmean(alones):,.0f} ({seeds})"]


if __name__ == "__main__":
    kept = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "runs" / "validation"
    kept.mkdir(parents=True, exist_ok=True)
    rows = [row(*pair, kept) for pair in zip(TASKS["distill"], read_record("distill"), strict=True)]
    print_table("Distillation", ["Env", "Teacher", "Student", "Clone", "From rewards"], rows)
