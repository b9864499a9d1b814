"""The runs that make the records of DPO and GRPO, from a pretrained model and public data. They never load JAX."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter import llm
from canter.config.kinds import as_plain
from canter.errors import DatasetError
from canter.llm.config import CONFIGS
from canter.runs.status import TaskRecord
from canter.validation import records
from canter.validation.language_data import calculator_steps, hold_out, preference_folds

N_FOLDS, N_HELD_OUT = 3, 200


class LanguageTask(NamedTuple):
    """`run` takes the task, the paths of `files` and a seed. `dataset` names the files and their origin."""

    name: str
    model: str
    dataset: str
    files: tuple[str, ...]
    score: float
    n_seeds: int
    config: Mapping[str, Any]
    run: Callable[..., records.Result]


def _run_fold(task: LanguageTask, files: list[Path], fold: int) -> records.Result:
    """The score is the share of held-out pairs whose chosen reply has the higher implicit reward."""
    folds = preference_folds(files[0], N_FOLDS, seed=0)
    held_out = folds.pop(fold)
    trainer = llm.DPOTrainer(
        task.model, [pair for rest in folds for pair in rest], task.config, fold, eval_dataset=held_out
    )
    metrics = trainer.train()
    longer = float(np.mean([len(pair["chosen"]) > len(pair["rejected"]) for pair in held_out]))
    beside = {"the longer reply wins": longer}
    return {"score": metrics["eval_accuracy"], "steps": trainer.num_steps, "episodes": len(held_out), "beside": beside}


def _run_seed(task: LanguageTask, files: list[Path], seed: int) -> records.Result:
    """The score is the rise in the reward of greedy completions, on steps of the test split that training lacks."""
    training, held_out = hold_out(calculator_steps(files[0]), calculator_steps(files[1]), N_HELD_OUT, seed)
    trainer = llm.GRPOTrainer(task.model, training, llm.numeric_answer, task.config, seed, eval_dataset=held_out)
    before, after = trainer.evaluate()["mean_reward"], trainer.train()["eval_mean_reward"]
    beside = {"reward before": before, "reward after": after}
    return {"score": after - before, "steps": trainer.num_steps, "episodes": len(held_out), "beside": beside}


LANGUAGE_TASKS = {
    "dpo": LanguageTask(
        name="held-out preference accuracy",
        model="distilbert/distilgpt2",
        dataset="PandaLM's human preferences (Wang et al., github.com/WeOpenML/PandaLM)",
        files=("pandalm_human_prefs/pairs.jsonl",),
        score=0.58,
        n_seeds=N_FOLDS,
        config={
            "learning_rate": 2e-4,
            "batch_size": 16,
            "micro_batch_size": 16,
            "group_by_prompt": True,
            "max_prompt_length": 64,
            "max_completion_length": 96,
            "truncate": True,
            "allow_empty_replies": True,
        },
        run=_run_fold,
    ),
    "grpo": LanguageTask(
        name="rise in held-out calculator reward",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        dataset="GSM8K's calculator steps (Cobbe et al., github.com/openai/grade-school-math)",
        files=("gsm8k/train.jsonl", "gsm8k/test.jsonl"),
        score=0.2,
        n_seeds=5,
        config={
            "learning_rate": 5e-4,
            "total_steps": 16,
            "micro_batch_size": 64,
            "max_completion_length": 12,
        },
        run=_run_seed,
    ),
}


def validate_language(name: str, work: Path, report: Callable[[str], None], data: Path | None) -> list[TaskRecord]:
    """`data` is the folder that holds the task's files. Finished seeds are kept in `work`, so a stopped run goes on."""
    task = LANGUAGE_TASKS[name]
    files = [(data or Path()) / file for file in task.files]
    if data is None or not all(file.is_file() for file in files):
        raise DatasetError(
            f"Validating {name} needs --data DIR, a folder with {' and '.join(task.files)}: {task.dataset}."
        )
    config = as_plain(CONFIGS[name](**task.config))
    try:
        versions = records.versions(("torch", "transformers", "peft", "numpy"))
    except ModuleNotFoundError as error:
        raise DatasetError(f'Validating {name} needs {error.name}: pip install ".[llm]"') from error
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    stamp = records.digest(task.model, config, versions, contents, records.source_code())
    work.mkdir(parents=True, exist_ok=True)
    results: list[Any] = []
    for seed in range(task.n_seeds):
        run = functools.partial(task.run, task, files, seed)
        results.append(records.kept_result(work / f"{name}-{seed}-{stamp}.json", run))
        report(f"{name}, {task.name}, seed {seed}: {results[-1]['score']:.3f}")
    record = records.summarise(
        results,
        env=f"{task.name} of {task.model}",
        score_to_reach=task.score,
        episodes=results[0]["episodes"],
        config=config,
        versions=versions,
        dataset=task.dataset,
        beside={key: float(np.mean([result["beside"][key] for result in results])) for key in results[0]["beside"]},
    )
    records.write_record(name, [record])
    return [record]
