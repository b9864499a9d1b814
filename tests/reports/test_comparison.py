import numpy as np
import pytest

from canter import CheckpointError, Dataset
from canter.data.dataset import fingerprint
from canter.reports.comparison import cautions, overall_standings, sort_into_tasks
from canter.reports.figures import headline_metrics
from canter.reports.reading import read_runs
from tests.reports.folders import write_run
from tests.support import ROOT


def tasks_in(*paths):
    return sort_into_tasks(read_runs(paths))


def test_datasets_of_one_name_are_not_pooled(tmp_path):
    for seed, rewards in enumerate(([0, 1], [0, 1], [1, 0])):
        dataset = Dataset.from_arrays([0.0, 1.0], [0, 1], rewards, [1, 1])
        write_run(tmp_path / str(seed), [1], seed=seed, dataset="arrays", data_fingerprint=fingerprint(dataset))
    assert [[run.seed for run in task.runs] for task in tasks_in(tmp_path)] == [[0, 1], [2]]


def test_runs_are_grouped_by_all_but_their_seed_and_named_by_what_tells_them_apart(tmp_path):
    fading = {"start": 0.1, "end": 0.0, "fraction": 1.0, "shape": "linear"}
    for name, length, n_steps, rate in (("a", 512, 128, 0.1), ("b", 500, 5, 0.1), ("c", 500, 5, fading)):
        for seed in (0, 1):
            config = {"total_timesteps": length, "gamma": 0.9, "n_steps": n_steps, "learning_rate": rate}
            write_run(tmp_path / name / str(seed), [1], config, seed=seed)
    write_run(tmp_path / "d", [1], algorithm="dqn")
    write_run(tmp_path / "e", [1], dataset="expert")
    write_run(tmp_path / ".copies" / "f", [1])
    online, offline = tasks_in(tmp_path, tmp_path / "a" / ".." / "d")
    assert (online.name, offline.name) == ("Maze", "Maze, dataset expert")
    assert [(group.label, len(group.runs)) for group in online.groups] == [
        ("ppo n_steps=128 learning_rate=0.1", 2),
        ("ppo n_steps=5 learning_rate=0.1", 2),
        ("ppo n_steps=5 learning_rate=0.1 to 0.0", 2),
        ("dqn", 1),
    ]


def test_a_curve_spans_its_seeds_and_extends_none(tmp_path):
    for seed, returns in enumerate([[0, 10], [1, 20, 30], [3, 40, 50], [100, 60, 70]]):
        write_run(tmp_path / str(seed), returns, seed=seed)
    (group,) = tasks_in(tmp_path)[0].groups
    curve = group.curve("mean_reward")
    assert np.array(curve).tolist() == [[100, 200, 300], [2, 30, 50], [0, 10, 30], [100, 60, 70], [True, True, False]]
    assert group.seconds_at(curve.steps).tolist() == [2, 4, 6]


def test_a_long_series_is_averaged_for_its_curve_but_not_for_its_score(tmp_path):
    (task,) = tasks_in(write_run(tmp_path, [0, 2] * 200))
    assert task.groups[0].curve("mean_reward").middle.tolist() == [1] * 200
    assert task.standings[0].iqm.value == 2


def test_evaluations_are_never_ranked_against_training_returns(tmp_path):
    write_run(tmp_path / "a", [{"step": 1, "mean_reward": 1, "eval_mean_reward": 9}])
    write_run(tmp_path / "b", [2], algorithm="dqn")
    assert [(x.label, x.iqm.value) for x in tasks_in(tmp_path)[0].standings] == [("dqn", 2), ("ppo", 1)]
    assert tasks_in(tmp_path / "a")[0].standings[0].iqm.value == 9


@pytest.mark.parametrize(("n_rows", "found"), [(21, []), (40, ["from 2,000 to 4,000 steps."])])
def test_unlike_lengths_are_pointed_out_but_not_a_rounding(n_rows, found, tmp_path):
    write_run(tmp_path / "a", [1] * 20)
    write_run(tmp_path / "b", [1] * n_rows, algorithm="dqn")
    assert [caution.partition(", ")[2] for caution in cautions(tasks_in(tmp_path)[0])] == found


def test_a_lone_evaluation_is_the_score_and_the_loss_is_the_curve(tmp_path):
    rows = [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}, {"step": 2, "mean_reward": 7}]
    (task,) = tasks_in(write_run(tmp_path / "offline", rows, dataset="expert"))
    assert (headline_metrics(task), task.standings[0].iqm.value) == (["loss"], 7)
    (task,) = tasks_in(write_run(tmp_path / "online", [*rows, {"step": 3, "mean_reward": 8}]))
    assert headline_metrics(task) == ["mean_reward"]


def test_tasks_are_put_on_one_scale(tmp_path):
    for env, algorithm, returns in [
        ("Maze", "ppo", [0, 10]),
        ("Maze", "dqn", [0, 5]),
        ("Maze", "a2c", [0, 1]),
        ("Hill", "ppo", [-500, -200]),
        ("Hill", "dqn", [-400, -100]),
    ]:
        write_run(tmp_path / env / algorithm, returns, env=env, algorithm=algorithm)
    assert [(x.label, x.iqm.value) for x in overall_standings(tasks_in(tmp_path))] == [("ppo", 0.875), ("dqn", 0.75)]
    assert overall_standings(tasks_in(tmp_path / "Maze")) == []


@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests/samples").iterdir()))
def test_the_stored_folders_are_read(version):
    tasks = {task.name: task for task in tasks_in(ROOT / "tests/samples" / version, ROOT / "tests/llm/samples")}
    assert tasks["dpo of a model"].standings[0].iqm.value == 1
    assert tasks["grpo of a model"].measure == "mean_reward"
    assert {"ppo", "sac"} < {group.label for group in tasks["Pendulum-v1"].groups}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"version": 2}', "Upgrade it"),
        ("run.json", '{"experiment": 1}', "not a Canter run folder.*version"),
        ("run.json", '{"version": 1, "algor', "run.json"),
        ("config.json", "[]", "config.json"),
        ("metrics.jsonl", "", "logged any metrics"),
        ("metrics.jsonl", '{"step": Infinity}\n', "Line 1"),
    ],
)
def test_a_damaged_folder_is_refused_by_cause(name, content, message, tmp_path):
    (write_run(tmp_path, [1]) / name).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        read_runs([tmp_path])
