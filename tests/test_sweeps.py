import functools
import json
import resource
import shutil
import signal
import threading
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import (
    Callback,
    CheckpointError,
    EnvError,
    EvalCallback,
    InvalidHyperparameter,
    NonFiniteError,
    Trainer,
    sweep,
)
from canter.algorithms import DQN, Algorithm, Feedback, Rollouts
from canter.envs import JaxEnv
from canter.envs.setup import EnvSetup
from canter.runs.folder import RunFolder
from canter.sweeps.plan import plan_sweep
from canter.sweeps.planner import Planner
from canter.training.loops.stacked import Stack
from tests.algorithms.offline.datasets import bandit
from tests.probe_envs import ACTIONS, NUMBER, Corridor, Counter
from tests.support import ROOT, TINY_PPO, TINY_REPLAY, Recorder, assert_same_tensors, saved, slow, weights


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("canter.training.backend.usable_cores", lambda: 2)


class Level(NamedTuple):
    policy: jax.Array


@dataclass(frozen=True, kw_only=True)
class Grower(Algorithm):
    """Its action starts at 1, and each update multiplies it by `growth`."""

    growth: float = 1.0
    n_steps: int = 2

    def data(self):
        return Rollouts(self.n_steps)

    def init(self, key, spec):
        return Level(jnp.ones(1))

    def act(self, policy, carry, seen, key, deterministic):
        return jnp.tile(policy, (len(seen.first), 1)), carry, ()

    def update(self, state, batch, key):
        level = state.policy * self.growth
        return Level(level), Feedback(), {"level": level[0]}


class Fragile(JaxEnv):
    """Its reward is NaN for an action under 0.1."""

    observation_space, action_space = NUMBER, ACTIONS["continuous"]

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, key, state, action):
        return (), jnp.zeros(1), jnp.where(action[0] < 0.1, jnp.nan, 1.0), True, False


def test_each_member_is_the_run_that_it_would_be_alone_from_one_trace(tmp_path, monkeypatch):
    calls = []
    for method in ("init", "update"):
        own = getattr(DQN, method)
        monkeypatch.setattr(DQN, method, lambda *given, own=own: calls.append(own.__name__) or own(*given))
    config = TINY_REPLAY | {"normalize_obs": True, "schedule_steps": 160}
    grid = {"learning_rate": [1e-2, 1e-3]}
    members = sweep("dqn", "CartPole-v1", config, seeds=[3, 4], grid=grid, total_timesteps=80, log_dir=tmp_path)
    assert calls == ["init", "update"]
    assert [(m.config["learning_rate"], m.seed) for m in members] == [(1e-2, 3), (1e-2, 4), (1e-3, 3), (1e-3, 4)]
    assert len({weights(member.trainer).tobytes() for member in members}) == 4

    member, folder = members[3], tmp_path / "learning_rate=0.001,seed=4"
    alone = Trainer("dqn", "CartPole-v1", config | {"learning_rate": 1e-3}, 4, log_dir=tmp_path / "alone")
    alone.train(80)
    assert member.log_dir == member.trainer.log_dir == folder and member.error is None
    for name in ("run.json", "config.json"):
        found, expected = (json.loads((x / name).read_text()) | {"id": None} for x in (folder, alone.log_dir))
        assert found == expected
    for found, expected in zip(*(RunFolder(x).read_metrics() for x in (folder, alone.log_dir)), strict=True):
        assert found.keys() == expected.keys()
        for name in found.keys() - {"seconds", "steps_per_second"}:
            assert found[name] == pytest.approx(expected[name], rel=1e-4)
    assert (folder / "curve.png").exists() and member.trainer.evaluate(2) == alone.evaluate(2)

    resumed = Trainer.from_checkpoint(folder)
    assert_same_tensors(saved(resumed, tmp_path)[1], saved(member.trainer, tmp_path)[1])
    assert resumed.train(80)["episodes"] == alone.train(80)["episodes"]
    found, expected = saved(resumed, tmp_path)[1], saved(alone, tmp_path)[1]
    assert found.keys() == expected.keys()
    for name in found.keys() - {x for x in found if x.startswith("replay.blocks")}:  # Those hold floats as their bits.
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_replay_is_not_copied_in_a_sweep(monkeypatch, in_tmp_path):
    found = []

    def measure(stack, n_iterations):
        found.append(stack._shares[0].program.memory_analysis())
        raise KeyboardInterrupt

    monkeypatch.setattr(Stack, "run", measure)
    with pytest.raises(KeyboardInterrupt):
        sweep("dqn", "CartPole-v1", TINY_REPLAY | {"buffer_size": 100_000}, seeds=range(4))
    assert found[0].temp_size_in_bytes < 0.05 * found[0].argument_size_in_bytes


def test_members_that_diverge_are_reported_and_the_rest_go_on(tmp_path):
    grid = {"growth": [1e15, 1.5, 0.5]}
    with pytest.warns(UserWarning, match="member growth=.*,seed=0 failed"):
        members = sweep(Grower, Fragile(), seeds=[0], grid=grid, total_timesteps=20, log_dir=tmp_path)
    exploded, sound, spoiled = members
    assert sound.error is None and sound.metrics["step"] == 20
    assert sound.trainer.state.policy == pytest.approx(1.5**10) == sound.metrics["level"]
    assert "in the update at step 6 (level = inf)" in str(exploded.error)
    assert "reward from env 0 was NaN or infinite at step 9" in str(spoiled.error)
    for member in (exploded, spoiled):
        assert isinstance(member.error, NonFiniteError) and member.trainer is None
        assert not (member.log_dir / "checkpoint.safetensors").exists()
    assert [row["step"] for row in RunFolder(spoiled.log_dir).read_metrics()] == [2, 4, 6, 8]
    assert Trainer.from_checkpoint(spoiled.log_dir / "earlier.safetensors", algorithm=Grower).state.policy >= 0.5**4


def test_on_a_dataset_members_share_held_out_episodes_and_keep_them_on_a_resume(tmp_path):
    actions = np.random.default_rng(0).uniform(-1, 1, (40, 1))
    dataset, config = bandit(actions, np.zeros(40)), {"hidden_sizes": [4], "batch_size": 8, "validation_percent": 25}
    first, second = sweep("bc", config=config, dataset=dataset, seeds=[1, 2], total_timesteps=10, log_dir=tmp_path)
    alone = Trainer("bc", config=config, dataset=dataset, seed=1)
    assert first.metrics["validation_loss"] == pytest.approx(alone.train(10)["validation_loss"], rel=1e-4)
    np.testing.assert_allclose(weights(first.trainer), weights(alone), atol=1e-5)
    assert first.metrics["validation_loss"] != second.metrics["validation_loss"]
    resumed = Trainer.from_checkpoint(second.log_dir, dataset=dataset)
    np.testing.assert_array_equal(resumed._run.learner.dataset.held_out, alone._run.learner.dataset.held_out)


def test_python_envs_and_other_shapes_train_one_after_another():
    class Turns(Counter):
        action_space = ACTIONS["continuous"]

    grid = {"n_steps": [2, 5]}
    with pytest.warns(UserWarning, match="n_steps=5,seed=0 failed: .*the gripper jammed"):
        short, long = sweep(Grower(growth=2.0), lambda: Turns(fails_at=5), seeds=[0], grid=grid, total_timesteps=4)
    assert (short.metrics["level"], short.config["n_steps"], short.log_dir) == (4, 2, None)
    assert isinstance(long.error, EnvError) and long.trainer is None


def test_the_progress_of_a_run_that_trains_alone_names_it(capsys):
    sweep(Grower, Fragile(), seeds=[7], total_timesteps=2, progress=True)
    assert "Fragile, seed=7  2/2" in capsys.readouterr().err


def test_ctrl_c_saves_every_member(in_tmp_path, monkeypatch, capsys):
    run = Stack.run
    monkeypatch.setattr(Stack, "run", lambda *given: run(*given) or signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sweep(Grower, Fragile(), seeds=[0], grid={"growth": [2.0, 3.0]}, total_timesteps=8)
    folders = sorted(in_tmp_path.glob("runs/*/growth*"))
    assert len(folders) == 2 and f"canter resume runs/{folders[0].parent.name} " in capsys.readouterr().err
    resumed = Trainer.from_checkpoint(folders[1], Fragile(), Grower)
    assert resumed.num_timesteps == 2 and resumed.train()["level"] == 3**4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 5}, "seeds must list"),
        ({"seeds": []}, "seeds must list"),
        ({"seeds": [0, -1]}, "Each seed must be"),
        ({"seeds": [1, 1]}, "seed=1 twice"),
        ({"grid": ["gamma"]}, "grid must map"),
        ({"grid": {"gama": [0.5]}}, "Did you mean 'gamma'"),
        ({"grid": {"gamma": 0.5}}, "grid's gamma must list"),
        ({"grid": {"gamma": [0.5, 1.5]}}, "gamma must be a number from 0 to 1"),
        ({"ray_address": "127.0.0.1:1"}, "no n_workers"),
        ({"env": None}, "needs an env"),
        ({"algorithm": "sac"}, "sac needs continuous actions"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(InvalidHyperparameter, match=message):
        sweep(**{"algorithm": "ppo", "env": "CartPole-v1", "log_dir": tmp_path} | options)
    assert list(tmp_path.iterdir()) == []


def test_a_mistake_that_fails_every_member_is_raised():
    with pytest.raises(InvalidHyperparameter, match="buffer_size is 2"):
        sweep("dqn", "CartPole-v1", TINY_REPLAY | {"buffer_size": 2}, seeds=[0])


def test_the_command_trains_a_grid_and_overwrites_nothing_unasked(canter, in_tmp_path):
    tiny = ["--set", "hidden_sizes=[]", "--set", "n_envs=1", "--steps", "10", "--episodes", "1", "--out", "out"]
    command = ["sweep", "a2c", "CartPole-v1", *tiny]
    output = canter(*command, "--seeds", "1-2", "--grid", "gamma=0.5, 9e-1")
    assert output.count("evaluated return") == 4 and output.count("mean of 2 seeds") == 2
    folder = in_tmp_path / "out" / "gamma=0.9,seed=2"
    assert json.loads((folder / "config.json").read_text())["gamma"] == 0.9
    assert json.loads((folder / "run.json").read_text())["seed"] == 2
    assert "n_steps" not in json.loads((folder / "config.json").read_text())
    assert RunFolder(folder).facts().inferred["n_steps"] == 16 * 5
    row = RunFolder(folder).read_metrics()[-1]
    assert f"gamma=0.9,seed=2  evaluated return {row['final_mean_reward']:.1f}" in output and row["final_episodes"] == 1
    with pytest.raises(CheckpointError, match="already holds"):
        sweep("a2c", "CartPole-v1", seeds=[0, 2], grid={"gamma": [0.9]}, log_dir="out")
    for words in (["--seeds", "3-1"], ["--seeds", "a"], ["--grid", "gamma"]):
        assert f"error: {words[0]} needs" in canter(*command, *words, status=2)


def interrupt_after(monkeypatch, n_slices):
    run, calls = Stack.run, []

    def counted(*given):
        run(*given)
        calls.append(given)
        if len(calls) == n_slices:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Stack, "run", counted)


@pytest.mark.extended
def test_one_command_finishes_a_sweep_whose_members_are_at_any_stage(canter, in_tmp_path, monkeypatch):
    sets = [word for key, value in TINY_REPLAY.items() for word in ("--set", f"{key}={value}")]
    command = ["sweep", "dqn", "CartPole-v1", *sets, "--seeds", "0-3", "--steps", "80", "--episodes", "0", "--out"]
    canter(*command, "whole")
    interrupt_after(monkeypatch, 4)
    assert "To go on: canter resume cut\n" in canter(*command, "cut", status=143)
    assert Trainer.from_checkpoint("cut/seed=0").num_timesteps == 32
    shutil.rmtree("cut/seed=2")
    shutil.copytree("whole/seed=3", "cut/seed=3", dirs_exist_ok=True)
    assert "--resume" in canter(*command, "cut", status=2)
    assert canter("resume", "cut").count("trained for 80 steps") == 4
    for name in ("seed=0", "seed=1", "seed=2", "seed=3"):
        found, expected = (Trainer.from_checkpoint(in_tmp_path / x / name) for x in ("cut", "whole"))
        np.testing.assert_allclose(weights(found), weights(expected), rtol=1e-4, atol=1e-5)
        assert [row["step"] for row in RunFolder(found.log_dir).read_metrics()] == list(range(8, 81, 8))
    assert "whose gamma is 0.99, not 0.5" in canter(*command, "cut", "--resume", "--set", "gamma=0.5", status=2)
    assert json.loads((in_tmp_path / "cut" / "sweep.json").read_text())["members"][0]["config"]["gamma"] == 0.99


def test_an_interrupted_sweep_with_no_folder_saves_its_finished_members_too(in_tmp_path):
    class Impatient(Counter):
        action_space, total = ACTIONS["continuous"], 0

        def step(self, action):
            Impatient.total += 1
            if Impatient.total == 2 * 8 + 4:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    arguments = {"seeds": range(4), "total_timesteps": 8}
    with pytest.raises(KeyboardInterrupt):
        sweep(Grower(growth=2.0), Impatient, **arguments)
    (folder,) = in_tmp_path.glob("runs/*")
    steps = [Trainer.from_checkpoint(x, algorithm=Grower).num_timesteps for x in sorted(folder.glob("seed=*"))]
    assert steps == [8, 8, 4]
    members = sweep(Grower(growth=2.0), Impatient, **arguments, log_dir=folder, resume=True)
    assert [member.metrics["level"] for member in members] == [16] * 4 and Impatient.total == 4 * 8


def test_a_member_whose_folder_breaks_costs_no_other_its_work(tmp_path, monkeypatch):
    run = Stack.run

    def spoil(*given):
        run(*given)
        if (tmp_path / "seed=1" / "metrics.jsonl").is_file():
            (tmp_path / "seed=1" / "metrics.jsonl").unlink()
            (tmp_path / "seed=1" / "metrics.jsonl").mkdir()

    monkeypatch.setattr(Stack, "run", spoil)
    with pytest.warns(UserWarning, match="seed=1 failed: Cannot write"):
        members = sweep(Grower(growth=2.0), Fragile(), seeds=range(3), total_timesteps=8, log_dir=tmp_path)
    assert [member.error is None for member in members] == [True, False, True]
    assert [Trainer.from_checkpoint(x.log_dir, algorithm=Grower).state.policy for x in members] == [16, 2, 16]


def test_a_member_whose_files_are_damaged_keeps_no_other_from_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr("canter.training.checkpoint.replay.INLINE_BYTES", 0)
    arguments = (Recorder(n_steps=2, window=1, batch_size=2), Corridor("discrete"))
    options = {"seeds": range(3), "total_timesteps": 12, "log_dir": tmp_path}
    interrupt_after(monkeypatch, 4)
    with pytest.raises(SystemExit):
        sweep(*arguments, **options)
    shutil.rmtree(tmp_path / "seed=1" / "replay")
    with pytest.warns(UserWarning, match="seed=1 failed: This checkpoint's replay"):
        members = sweep(*arguments, **options, resume=True)
    assert [member.metrics.get("step") for member in members] == [12, None, 12]
    (tmp_path / "seed=2" / "metrics.jsonl").write_text("no row\n")
    with pytest.warns(UserWarning, match="seed=[12] failed"):
        members = sweep(*arguments, **options, resume=True)
    assert [member.metrics.get("step") for member in members] == [12, None, None]


def test_a_stack_goes_on_with_its_only_member_that_could_start(tmp_path):
    (tmp_path / "seed=1" / ".lock").mkdir(parents=True)
    with pytest.warns(UserWarning, match="seed=1 failed"):
        members = sweep(Recorder(), Corridor("discrete"), seeds=range(2), total_timesteps=8, log_dir=tmp_path)
    assert [member.metrics.get("step") for member in members] == [8, None]


def test_a_member_whose_env_fails_to_close_keeps_its_result():
    class Sticky(Counter):
        def close(self):
            if self.steps:
                raise OSError("the port is stuck")

    with pytest.warns(UserWarning, match="failed to close: the port is stuck"):
        members = sweep(Recorder(), Sticky, seeds=range(2), total_timesteps=8)
    assert [member.trainer.num_timesteps for member in members] == [8, 8]


def test_a_sweep_keeps_within_the_open_files_allowed(tmp_path, monkeypatch):
    sizes, make = [], Stack.__init__
    monkeypatch.setattr(Stack, "__init__", lambda self, runs, loop: sizes.append(len(runs)) or make(self, runs, loop))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (12, 12))
    members = sweep(Grower, Fragile(), seeds=range(5), total_timesteps=2, log_dir=tmp_path)
    assert sizes == [3, 2] and not any(member.error for member in members)


@pytest.mark.extended
def test_overwriting_leaves_no_old_member_for_a_resume_to_take_as_finished(tmp_path, monkeypatch):
    arguments = {"seeds": [0, 1], "grid": {"n_steps": [4, 8]}, "total_timesteps": 32, "log_dir": tmp_path}
    sweep("ppo", "CartPole-v1", TINY_PPO, **arguments)
    interrupt_after(monkeypatch, 1)
    with pytest.raises(SystemExit):
        sweep("ppo", "CartPole-v1", TINY_PPO, **arguments, overwrite=True)
    assert {x.parent.name for x in tmp_path.glob("*/*.safetensors")} == {"n_steps=4,seed=0", "n_steps=4,seed=1"}


def test_a_sweep_is_not_resumed_with_other_env_arguments(tmp_path):
    def run(**arguments):
        env = functools.partial(gymnasium.make, "Pendulum-v1", **arguments)
        return sweep(Grower, env, seeds=[0], total_timesteps=2, log_dir=tmp_path, resume=True)

    run(g=1.0)
    with pytest.raises(CheckpointError, match=r"another env or dataset \(Pendulum-v1 with g=1\)"):
        run(g=2.0)
    assert run(g=1.0)[0].metrics["step"] == 2


def test_a_resumed_sweep_keeps_the_defaults_that_it_was_started_with(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Later(Grower):
        name = "grower"
        growth: float = 3.0

    arguments = {"seeds": [0, 1], "total_timesteps": 4, "log_dir": tmp_path}
    sweep(Grower, Fragile(), {"gamma": 0.5}, **arguments)
    shutil.rmtree(tmp_path / "seed=1")
    assert [x.metrics["level"] for x in sweep(Later, Fragile(), {"gamma": 0.5}, **arguments, resume=True)] == [1, 1]
    with pytest.raises(CheckpointError, match=r"whose gamma is 0\.5, not 0\.99"):
        sweep(Later, Fragile(), **arguments, resume=True)


@pytest.mark.extended
def test_a_member_whose_evaluation_fails_costs_no_other_its_own(canter, in_tmp_path, monkeypatch):
    def evaluate(trainer, *arguments, own=Trainer.evaluate):
        if trainer.log_dir.name == "seed=0":
            raise EnvError("the gripper jammed")
        return own(trainer, *arguments)

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    shutil.copytree(ROOT / "tests/samples/v2/sweep", "sweep")
    canter("resume", "sweep", "--episodes", "1", status=1)
    last_rows = [RunFolder(in_tmp_path / "sweep" / f"seed={seed}").read_metrics()[-1] for seed in (0, 1)]
    assert [row.get("final_episodes") for row in last_rows] == [None, 1]


@pytest.mark.parametrize("name", ["dqn", pytest.param("ppo", marks=pytest.mark.extended)])
def test_many_members_on_a_core_compile_and_share_their_counters(name, monkeypatch):
    shared, run = [], Stack.run

    def noting(self, n_iterations):
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self._program.shapes)]
        shared.extend(path.split(".")[-1] for path, axis in zip(paths, self._program.axes, strict=True) if axis is None)
        run(self, n_iterations)

    monkeypatch.setattr(Stack, "run", noting)
    config = TINY_REPLAY | {"batch_size": 512} if name == "dqn" else TINY_PPO | {"n_steps": 256, "batch_size": 512}
    sweep(name, "CartPole-v1", config, seeds=range(20), total_timesteps=32, progress=False)
    assert {"iterations", "count", *(["cursor", "length"] if name == "dqn" else [])} <= set(shared)


class StopsHigh(Callback):
    every = 2

    def __init__(self):
        self.levels, self.ended_at = [], None

    def on_step(self, trainer, metrics):
        self.levels.append(metrics["level"])
        if metrics["level"] >= 9:
            trainer.stop()

    def on_end(self, trainer, metrics):
        self.ended_at = trainer.num_timesteps


def test_a_callback_stops_its_own_member_with_the_state_that_it_had(tmp_path):
    options = {"seeds": [0], "grid": {"growth": [3.0, 1.0, 2.0]}, "total_timesteps": 12, "log_dir": tmp_path}
    members = sweep(Grower, Fragile(), callbacks=(given := StopsHigh()), **options)
    assert [x.callbacks[0].levels for x in members] == [[3, 9], [1] * 6, [2, 4, 8, 16]] and given.levels == []
    assert [x.callbacks[0].ended_at for x in members] == [4, 12, 8]
    for found in (members, sweep(Grower, Fragile(), callbacks=lambda: [StopsHigh()], resume=True, **options)):
        assert [(x.trainer.num_timesteps, x.trainer.state.policy) for x in found] == [(4, 9), (12, 1), (8, 16)]
    assert Trainer.from_checkpoint(members[0].log_dir, Fragile(), Grower).train()["level"] == 3**6


def test_callbacks_that_members_cannot_each_have_are_refused():
    locked = StopsHigh()
    locked.lock = threading.Lock()
    for callback, message in ((locked, "callbacks=lambda"), (EvalCallback(best_path="best"), "best_path")):
        with pytest.raises(InvalidHyperparameter, match=message):
            sweep(Grower, Fragile(), callbacks=callback)


class Peak(Fragile):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, at):
        self.at = at

    def step(self, key, state, action):
        return (), jnp.zeros(1), -jnp.abs(action[0] - self.at), True, False


@pytest.mark.parametrize("n_workers", [0, slow(2)])
def test_a_grid_varies_the_env_and_each_member_keeps_its_best_policy(n_workers, tmp_path):
    algorithm = Grower(growth=0.5)
    options = {"seeds": [0, 1], "total_timesteps": 8, "log_dir": tmp_path, "n_workers": n_workers}
    members = sweep(algorithm, Peak, grid={"env.at": [0.25, 0.15]}, eval_every=2, stop_at=-0.01, **options)
    assert [(x.log_dir.name, x.env_kwargs, x.trainer.num_timesteps) for x in members[1:3]] == [
        ("env.at=0.25,seed=1", {"at": 0.25}, 4),
        ("env.at=0.15,seed=0", {"at": 0.15}, 8),
    ]
    bests = [Trainer.from_checkpoint(x.log_dir / "best.safetensors", algorithm=Grower) for x in members]
    assert [best.state.policy for best in bests] == [0.25, 0.25, 0.125, 0.125]
    assert RunFolder(members[2].log_dir).facts().env_setup == {"env_kwargs": {"at": 0.15}}


@pytest.mark.extended
def test_the_command_resumes_with_its_env_arguments_evaluations_and_first_weights(canter, in_tmp_path, monkeypatch):
    sets = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]
    canter("train", "ppo", "Pendulum-v1", *sets, "--steps", "16", "--episodes", "0", "--out", "first")
    command = ["sweep", "ppo", "Pendulum-v1", *sets, "--seeds", "0", "--steps", "32", "--episodes", "1", "--out", "out"]
    command += ["--grid", "env.g=5,10.0", "--init-from", "first", "--eval-every", "16"]
    with monkeypatch.context() as patch:
        patch.setattr(EvalCallback, "on_step", lambda *_: signal.raise_signal(signal.SIGTERM))
        canter(*command, "--env-arg", "max_episode_steps=7", status=143)
    assert "another env" in canter(*command, "--resume", "--env-arg", "max_episode_steps=8", status=2)
    canter("resume", "out")
    for name, g in (("env.g=5,seed=0", 5), ("env.g=10.0,seed=0", 10)):
        folder = RunFolder(in_tmp_path / "out" / name)
        assert folder.facts().env_setup == {"env_kwargs": {"max_episode_steps": 7, "g": g}}
        assert folder.facts().init_from["step"] == 16 and (folder.path / "best.safetensors").exists()
        assert [row["eval_mean_length"] for row in folder.read_metrics() if "eval_mean_length" in row][-1] == 7


def test_no_member_has_a_preset_if_the_grid_makes_a_variant_of_the_env(monkeypatch):
    monkeypatch.setattr("canter.algorithms.registry.presets", lambda: {"ppo": {"Pendulum-v1": {"gamma": 0.5}}})
    for values, gammas in (([10.0], [0.5]), ([10.0, 5.0], [0.995, 0.995])):
        planner = Planner("ppo", "Pendulum-v1", None, None, None, True, EnvSetup(), None)
        assert [x.algorithm.gamma for x in plan_sweep(planner, [0], {"env.g": values}, False).members] == gammas
