"""The teachers behind `distill`'s record, beside what the same student learns from rewards alone in as many steps."""

from benchmarks.harness import ROOT, print_table
from canter import Trainer
from canter.runs.status import TaskRecord, read_record
from canter.validation.raw import REWARD_FACTOR
from canter.validation.tasks import TASKS, Task
from canter.validation.teachers import students_env, teacher_of, whole_env

EVALUATION_SEED = 1_000_000
KEPT = ROOT / "runs" / "validation"  # `canter validate distill` keeps its teachers there too.


def row(task: Task, record: TaskRecord, n_seeds: int) -> list[str]:
    def score(trainer: Trainer, seed: int = 0) -> float:
        return trainer.evaluate(task.episodes, EVALUATION_SEED + seed * task.episodes).mean_reward / REWARD_FACTOR

    def alone(seed: int) -> float:
        config = {key: record.config[key] for key in ("actor_obs", "hidden_sizes", "lstm_hidden_size")}
        with Trainer("recurrent_ppo", students_env(task), config, seed) as trainer:
            trainer.train(task.steps)
            return score(trainer, seed)

    with Trainer.from_checkpoint(teacher_of(task, KEPT), whole_env(task)) as teacher:
        teachers = score(teacher)
    return [task.env, f"{teachers:,.0f}", ", ".join(f"{alone(seed):,.0f}" for seed in range(n_seeds))]


def main(rounds: int = 3) -> None:
    KEPT.mkdir(parents=True, exist_ok=True)
    rows = [row(*pair, rounds) for pair in zip(TASKS["distill"], read_record("distill"), strict=True)]
    print_table("Mean return", ["Env", "The teacher", "From rewards alone, for each seed"], rows)
