import json
import signal
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import CheckpointError, EnvError, InvalidHyperparameter, NonFiniteError, Trainer, sweep
from canter.algorithms import DQN, Algorithm, Feedback, Rollouts
from canter.envs import JaxEnv
from canter.runs.folder import RunFolder
from canter.training.loops.stacked import Stack
from tests.algorithms.offline.datasets import bandit
from tests.probe_envs import ACTIONS, NUMBER, Counter
from tests.support import TINY_REPLAY, assert_same_tensors, saved, weights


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
        return policy[None], carry, ()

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
        assert (folder / name).read_text() == (alone.log_dir / name).read_text()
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


def test_replay_is_not_copied_in_a_sweep(monkeypatch):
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


def test_ctrl_c_saves_every_member(in_tmp_path, monkeypatch, capsys):
    run = Stack.run
    monkeypatch.setattr(Stack, "run", lambda *given: run(*given) or signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sweep(Grower, Fragile(), seeds=[0], grid={"growth": [2.0, 3.0]}, total_timesteps=8)
    folders = sorted(in_tmp_path.glob("runs/*/*"))
    assert len(folders) == 2 and f"canter resume {folders[0].relative_to(in_tmp_path)}" in capsys.readouterr().err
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
    with pytest.raises(CheckpointError, match="already holds"):
        sweep("a2c", "CartPole-v1", seeds=[0, 2], grid={"gamma": [0.9]}, log_dir="out")
    for words in (["--seeds", "3-1"], ["--seeds", "a"], ["--grid", "gamma"]):
        assert f"error: {words[0]} needs" in canter(*command, *words, status=2)
