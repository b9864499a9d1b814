import re
import sys
from importlib.metadata import version

import gymnasium
import pytest
from gymnasium import spaces
from msgspec.structs import replace
from scipy.stats import trim_mean

from canter import InvalidHyperparameter, Trainer, compute_gae, trainer
from canter.algorithms.parts import advantages
from canter.algorithms.registry import ALGORITHMS
from canter.cli import main
from canter.config.implied import with_implied
from canter.envs.builtin.simple_spread import SPREAD_ID, SimpleSpread
from canter.envs.source import EnvSource
from canter.runs import status
from canter.runs.status import TaskRecord, interquartile_mean, read_record, status_of
from canter.steps import Spec
from canter.trainer import ALGORITHM_STATUS, algorithm_status
from canter.validation import runner
from canter.validation.behaviour import behaves_alike, behaviour_of
from canter.validation.controls import IDLE, RANDOM, untrained_scores
from canter.validation.datasets import ORIGINS
from canter.validation.maze import DISCRETE_MAZE_ID, MAZE_ID, START, maze_pieces
from canter.validation.obstacle import OBSTACLE_ID, obstacle_demonstrations
from canter.validation.raw import RawUnits
from canter.validation.tasks import TASKS, Task
from docs.generate import DOCS
from docs.generate.algorithms import PAGE
from tests.algorithms.multi_agent.team_envs import Twice
from tests.probe_envs import FollowTheCue
from tests.support import TINY_PPO, slow


@pytest.mark.parametrize("scores", [[1, 2, 9], [100, 1, 2, 6, -50], list(range(11))])
def test_iqm_is_the_quarter_trimmed_mean(scores):
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25))


RECORDED = [name for name in ALGORITHMS if read_record(name)]


def spec_of(task):
    """One of the same sizes, since not every env is installed."""
    if task.env == SPREAD_ID:
        return EnvSource(SimpleSpread()).spec
    n_obs, n_actions = task.sizes
    is_discrete = any(name in task.env for name in ("CartPole", "Acrobot", "MountainCar-", "LunarLander", "Discrete"))
    is_discrete |= task.env.startswith("pgx/")
    seen = spaces.Box(-1, 1, (n_obs,))
    if task.config.get("teacher_obs"):  # Every student has two sensors.
        seen = spaces.Dict(sensors=spaces.Box(-1, 1, (2,)), state=spaces.Box(-1, 1, (n_obs - 2,)))
    return Spec(seen, spaces.Discrete(n_actions) if is_discrete else spaces.Box(-1, 1, (n_actions,)))


@pytest.mark.parametrize("name", RECORDED)
def test_shipped_records_are_of_todays_tasks_and_settings(name):
    for recorded, task in zip(read_record(name), TASKS[name], strict=True):
        assert (recorded.env, recorded.raw, recorded.online_steps) == (task.env, task.raw, task.online_steps)
        assert task.score is None or recorded.score_to_reach == task.score
        assert bool(recorded.data_fingerprint) == bool(task.dataset)
        assert (recorded.episodes, len(recorded.scores)) == (task.episodes, task.seeds)
        assert recorded.dataset == (task.dataset and f"{task.dataset}: {ORIGINS[task.dataset]}")
        assert recorded.online_beside.keys() == set(task.beside)
        assert list(recorded.ablations) == ([task.ablation.label] if task.ablation else [])
        today = runner.resolved_config(name, task, task.shrunk, spec_of(recorded))
        assert with_implied(recorded.config, today) == today
        assert recorded.steps == pytest.approx(task.steps, rel=0.03)
        assert recorded.behaviour


@pytest.mark.parametrize("name", [x if x in ("ppo", "dqn", "sac") else slow(x) for x in RECORDED])
def test_the_code_behaves_as_it_did_for_its_record(name):
    kinds = {(spec_of(task).action_kind == "discrete", bool(task.dataset)): task for task in read_record(name)}
    for kind, task in kinds.items():
        if any(version(package) != task.versions[package] for package in ("jax", "optax")):
            pytest.skip("The record is of other versions of JAX or Optax.")
        found = behaviour_of(name, *kind)
        assert behaves_alike(task.behaviour, found), f"Run `canter validate {name}`: {task.behaviour} is now {found}."


def test_a_change_of_maths_changes_the_fingerprint(monkeypatch):
    before = behaviour_of("a2c", True)
    monkeypatch.setattr(advantages, "compute_gae", lambda *given, **options: compute_gae(*given[:4], **options))
    assert not behaves_alike(before, behaviour_of("a2c", True))


def test_every_status_is_its_records():
    for name in ALGORITHMS:
        assert algorithm_status(name.upper()) == ALGORITHM_STATUS[name] == status_of(read_record(name))


SOUND = TaskRecord(
    env="",
    score_to_reach=90,
    scores=[95] * 5,
    iqm=95,
    interval=(95, 95),
    episodes=1,
    steps=1,
    seconds=1,
    config={},
    versions={},
    behaviour={"loss": 1},
    controls={"random play": 0},
    ablations={"no critic": 80},
)


@pytest.mark.parametrize(
    "flaw",
    [
        {"scores": [95, 95, 95, 95, 0]},
        {"scores": [89, 89, 89, 89, 200]},
        {"controls": {"random play": 0, "doing nothing": 90}},
        {"controls": {}},
        {"ablations": {"no critic": 91}},
        {"ablations": {}},
        {"behaviour": {}},
        {"online": [50, 49, 60]},
        {"online": [50, 55, 50]},
    ],
)
def test_a_record_validates_only_if_every_rule_holds(flaw):
    assert (status_of([SOUND]), status_of([replace(SOUND, **flaw)])) == ("validated", "experimental")


def test_controls_are_random_play_and_the_best_idling():
    assert untrained_scores(FollowTheCue("discrete"), 1000, 0) == pytest.approx({RANDOM: -5 / 3, IDLE: -1}, abs=0.15)
    assert untrained_scores(FollowTheCue("continuous"), 1000, 0) == pytest.approx({RANDOM: -7 / 3, IDLE: -1}, abs=0.2)
    team = untrained_scores(Twice(FollowTheCue("discrete")), 1000, 0)
    assert team == pytest.approx({RANDOM: -5 / 3, IDLE: -1}, abs=0.15)


@pytest.mark.parametrize("env_id", [MAZE_ID, DISCRETE_MAZE_ID])
def test_no_piece_leads_from_the_mazes_start_to_its_goal(env_id):
    pieces = list(maze_pieces(gymnasium.make(env_id), 300, 0))
    paid = [piece for piece in pieces if piece.terminated]
    assert paid and all(piece.rewards.sum() == 100 * piece.terminated for piece in pieces)
    assert all(piece.observations[:, 1].min() >= 4 for piece in paid)
    assert any(tuple(piece.observations[0].astype(int)) == START for piece in pieces)


def test_the_obstacle_stops_the_mean_of_its_demonstrations():
    env = gymnasium.make(OBSTACLE_ID)
    shown = list(obstacle_demonstrations(env, 40, 0))
    assert all(episode.rewards.sum() == 100 for episode in shown)
    env.reset(seed=0)
    ended = [env.step(action)[2] for action in sum(episode.actions for episode in shown)[:8] / 40]
    assert ended == [False] * 7 + [True]


def test_raw_units_scale_and_shift_observations_and_scale_rewards():
    raw, plain = RawUnits("Pendulum-v1"), gymnasium.make("Pendulum-v1")
    raw.reset(seed=0), plain.reset(seed=0)
    (obs, reward, *_), (plain_obs, plain_reward, *_) = raw.step([1.0]), plain.step([1.0])
    assert [*obs, reward] == pytest.approx([*(plain_obs + 5) * [1000, 10**0.5, 0.01], 1000 * plain_reward])


def test_an_unknown_algorithm_has_no_status():
    with pytest.raises(InvalidHyperparameter, match="Did you mean 'sac'"):
        algorithm_status("sack")


def test_an_experimental_algorithm_warns_and_lists_the_validated(monkeypatch):
    monkeypatch.setattr(trainer, "ALGORITHM_STATUS", {"ppo": "experimental", "dqn": "validated"})
    with pytest.warns(UserWarning, match="ppo is experimental.*Validated: dqn"):
        made = Trainer("ppo", "CartPole-v1", TINY_PPO)
    assert repr(made) == "Trainer(algorithm='ppo', env='CartPole-v1', status='experimental')"


@pytest.mark.extended
def test_validate_records_a_miss_and_reruns_only_what_changed(in_tmp_path, monkeypatch, capsys):
    shrunk, behaviour = dict(TINY_PPO), {"loss": 1.0}
    monkeypatch.setattr(runner, "behaviour_of", lambda *_: behaviour)
    monkeypatch.setattr(status, "RECORDS", in_tmp_path)
    monkeypatch.setitem(
        TASKS,
        "ppo",
        [Task("CartPole-v1", 501, 16, 2, raw=True, shrunk=shrunk, seeds=2).against("no clipping", clip_range=9)],
    )
    monkeypatch.setattr(sys, "argv", ["canter", "validate", "ppo"])

    def kept_after_validating():
        with pytest.raises(SystemExit, match="1"):
            main()
        return {path: path.stat().st_mtime_ns for path in in_tmp_path.glob("runs/validation/*.json")}

    kept = kept_after_validating()
    (task,) = read_record("ppo")
    assert "Status: experimental" in capsys.readouterr().out
    assert (len(kept), task.steps) == (4, 16) and task.interval[0] <= task.iqm <= task.interval[1] <= 500
    assert kept_after_validating() == kept
    assert [*task.controls, *task.ablations] == [RANDOM, IDLE, "no clipping"]
    behaviour["loss"] = 2.0
    assert len(kept_after_validating()) == 8


def test_the_manual_shows_the_records():
    page = (DOCS / PAGE).read_text(encoding="utf-8")
    for name in ALGORITHMS:
        assert re.search(rf"^\| \[`{name}`\].*\| {algorithm_status(name)} \|", page, re.MULTILINE)


def test_the_manual_says_why_each_experimental_algorithm_is_so():
    page = (DOCS / "reference/evidence.md").read_text(encoding="utf-8")
    section = page.partition("## Experimental algorithms")[2].partition("\n## ")[0]
    explained = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", section, re.MULTILINE)))
    assert set(explained) == {name for name, status in ALGORITHM_STATUS.items() if status == "experimental"}
