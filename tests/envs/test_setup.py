import datetime
import functools
import json
import math

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from canter import CheckpointError, DimensionMismatch, EnvError, EvalCallback, InvalidHyperparameter, Trainer
from canter.cli.options import env_setup
from canter.envs.setup import EnvSetup, NotStored
from canter.envs.source import EnvSource
from tests.envs import shop
from tests.envs.shop import JaxShop, Shop, Tax
from tests.probe_envs import Counter
from tests.support import TINY_PPO, slow

FILE, TEST = shop.__file__, {"split": "test"}
FLAGS = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]


def source(env, **setup):
    return EnvSource(env, setup=EnvSetup(**setup))


@pytest.mark.parametrize(("env", "workers"), [(Shop, 0), (f"{FILE}:Shop", 1), (JaxShop, 0)])
def test_arguments_reach_training_and_options_reach_only_evaluation(env, workers):
    with Trainer("ppo", env, TINY_PPO, env_kwargs={"price": 2.0}, eval_options=TEST, env_workers=workers) as trainer:
        assert trainer.evaluate(2).mean_reward == 60
        assert trainer.train(32)["mean_reward"] == 6
        assert trainer.evaluate(2, options={"split": "train"}).mean_reward == 6
        assert trainer.evaluate(2, options={"noise": 1}).mean_reward == 60
        assert trainer.evaluate(2, env_kwargs={"price": 5.0}).mean_reward == 150


def test_an_evaluation_env_has_the_runs_wrappers_and_the_arguments_that_it_takes():
    trainer = Trainer("ppo", Shop, TINY_PPO, env_kwargs={"price": 2.0}, wrappers=[Tax], eval_env_kwargs={"days": 5})
    assert (trainer.train(16)["mean_reward"], trainer.evaluate(1).mean_reward) == (3, 5)
    assert trainer.evaluate(1, env=Shop(price=8.0)).mean_reward == 12
    assert trainer.evaluate(1, env=lambda price: Shop(price + 1)).mean_reward == 4.5
    with pytest.raises(EnvError, match="has Tax already"):
        trainer.evaluate(1, env=Tax(Shop()))


def test_options_for_an_env_object_do_not_leak_into_its_training():
    trainer = Trainer("ppo", SyncVectorEnv([Shop] * 2), TINY_PPO, callbacks=EvalCallback(16), eval_options=TEST)
    metrics = trainer.train(64)
    assert (metrics["mean_reward"], metrics["eval_mean_reward"]) == (3, 30)


def test_training_may_have_reset_options_too():
    trainer = Trainer("ppo", Shop, TINY_PPO, reset_options=TEST, eval_options={"split": "train"})
    assert (trainer.train(16)["mean_reward"], trainer.evaluate(1).mean_reward) == (30, 3)


@pytest.mark.parametrize(
    ("env", "setup", "message"),
    [
        (Shop(), {"env_kwargs": {"price": 2}}, "made already"),
        (Shop, {"env_kwargs": {"prize": 2}}, "prize"),
        (Shop, {"wrappers": ["TimeLimt(3)"]}, "Did you mean 'TimeLimit'"),
        (Shop, {"wrappers": ["TimeLimit(print(1))"]}, "plain values"),
        (Shop, {"wrappers": ["TimeLimit(1)(2)"]}, "plain values"),
        (Shop, {"wrappers": [lambda env: None]}, "returned None"),
        (Counter, {"eval_options": TEST}, "never reads its `options`"),
        (lambda: VectorWrapper(SyncVectorEnv([Shop] * 2)), {"eval_options": TEST}, "resets its members by itself"),
    ],
)
def test_what_cannot_take_effect_is_refused_at_the_start(env, setup, message, tmp_path):
    with pytest.raises(EnvError, match=message):
        Trainer("ppo", env, log_dir=tmp_path / "run", **setup)
    assert not (tmp_path / "run").exists()


def test_an_evaluation_env_that_does_not_fit_is_refused_at_the_start():
    with pytest.raises(DimensionMismatch):
        Trainer("ppo", Shop, TINY_PPO, eval_env="CartPole-v1")
    with pytest.raises(InvalidHyperparameter, match="env_kwargs must map"):
        Trainer("ppo", Shop, env_kwargs=["price"])


def test_arguments_make_the_same_variant_as_the_object_and_turn_off_the_port():
    changed, same = source("Pendulum-v1", env_kwargs={"g": 3.7}), source("Pendulum-v1", env_kwargs={"g": 10.0})
    assert changed.variant == EnvSource(gymnasium.make("Pendulum-v1", g=3.7)).variant == "g=3.7"
    assert changed.jax_env is None and same.variant == "" and same.jax_env is not None
    for setup in ({"wrappers": ["TimeLimit(5)"]}, {"reset_options": {"x_init": 0.1}}):
        assert source("Pendulum-v1", **setup).jax_env is None and source("Pendulum-v1", **setup).variant
    assert source(Shop, env_kwargs={"price": 2}, wrappers=[f"{FILE}:Tax(0.2)"]).variant == "price=2, Tax(rate=0.2)"
    assert source(lambda level: Shop(), env_kwargs={"level": 3}).variant == "level=3"
    assert "gravity=3" in source("gymnax/CartPole-v1", env_kwargs={"gravity": 3.0}).variant


@pytest.mark.parametrize(
    "value", [2e4, (4, 4), [1, (2,)], {1: "a"}, {"python": "1"}, {"not_stored": 1}, -math.inf, None, "data/a.csv", True]
)
def test_a_stored_argument_comes_back_with_its_own_type(value):
    stored = json.loads(json.dumps(EnvSetup(env_kwargs={"size": value}).stored(), allow_nan=False))
    assert repr(EnvSetup.from_stored(stored).env_kwargs["size"]) == repr(value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("data", ["a/prices.csv", "b/prices.csv"]),
        ("data", [{"files": ["a/prices.csv"]}, {"files": ["b/prices.csv"]}]),
        ("map_seed", [0, 1]),
        ("token", ["BTC", "ETH"]),
        ("start", [datetime.date(2021, 1, 1), datetime.date(2023, 1, 1)]),
    ],
)
def test_arguments_that_differ_make_variants_that_differ(name, values):
    makers = {name: lambda **arguments: Shop(), "extra": Shop}
    for key, maker in makers.items():
        if key == name or name in ("data", "start"):
            assert len({source(maker, env_kwargs={key: value}).variant for value in values}) == 2
    assert len({source(Shop, reset_options={name: value}).variant for value in values}) == 2


@pytest.mark.parametrize(
    "secret", ["bob:hunter2@db/prices.csv", "host=db password=hunter2", "-----BEGIN KEY-----\n" + "hunter2 " * 200]
)
def test_no_secret_is_stored_or_shown(secret):
    setup = {"env_kwargs": {"extra": secret}, "reset_options": {"source": secret}}
    assert "hunter2" not in source(Shop, **setup).variant
    wrappers = ["a.py:Login(password='hunter2')", "a.py:Login('hunter2')", functools.partial(Tax, rate=secret)]
    assert "hunter2" not in json.dumps(EnvSetup(**setup, wrappers=wrappers).stored())


def test_a_wrapper_that_is_given_again_takes_its_own_place():
    stored = EnvSetup.from_stored(EnvSetup(wrappers=["TimeLimit(3)", "a.py:Tax", lambda env: env]).stored())

    def after(*given):
        return list(stored.updated(EnvSetup(wrappers=given)).wrappers)

    assert after(print, Tax) == after("TimeLimit(3)", Tax, print) == ["TimeLimit(3)", Tax, print]
    assert after("ClipAction", "TimeLimit(5)") == ["TimeLimit(5)", *stored.wrappers[1:], "ClipAction"]


def test_a_date_on_the_command_line_is_text():
    assert env_setup(["start=2021-01-01"]).env_kwargs == {"start": "2021-01-01"}


def test_a_resume_that_would_evaluate_elsewhere_is_refused_and_changes_nothing(tmp_path):
    Trainer("ppo", Shop, TINY_PPO, log_dir=tmp_path, callbacks=EvalCallback(16)).train(16)
    with pytest.raises(CheckpointError, match="chosen in its training env"):
        Trainer.from_checkpoint(tmp_path, Shop, eval_options=TEST, callbacks=EvalCallback(16)).train(16)
    assert Trainer.from_checkpoint(tmp_path, Shop, callbacks=EvalCallback(16)).train(16)["eval_mean_reward"] == 3


def test_a_compiled_run_is_evaluated_with_a_further_wrapper(canter):
    Trainer("ppo", "Pendulum-v1", TINY_PPO).save("a.safetensors")
    said = canter("eval", "a.safetensors", "--wrapper", "TimeLimit(5)", "--episodes", "1")
    assert "Evaluated in Pendulum-v1 (max_episode_steps=5)" in said and "mean length 5" in said


def test_a_stored_file_names_no_code():
    stored = {"wrappers": [f"{FILE}:Tax", "RecordVideo('x')"], "eval_env": f"{FILE}:Shop"}
    setup = EnvSetup.from_stored(stored)
    assert all(isinstance(x, NotStored) for x in (*setup.wrappers, setup.eval_env))
    with pytest.raises(CheckpointError):
        EnvSetup.from_stored({"env_kwargs": {"x": {"python": "__import__('os')"}}})


@pytest.mark.parametrize("extra", [{"api_key": "hunter2"}, "postgres://me:hunter2@db", slow(np.arange(50))])
def test_a_secret_or_an_object_is_not_stored_and_must_be_given_again(extra, tmp_path):
    Trainer("ppo", Shop, TINY_PPO, env_kwargs={"price": 2.0, "extra": extra}, log_dir=tmp_path).train(16)
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    Trainer.from_checkpoint(tmp_path).predict(np.zeros(1))
    with pytest.raises(EnvError, match=r"env_kwargs had extra.*--env-arg"):
        Trainer.from_checkpoint(tmp_path, Shop)
    assert Trainer.from_checkpoint(tmp_path, Shop, env_kwargs={"extra": extra}).train(16)["mean_reward"] == 6


def test_a_run_on_an_id_goes_on_with_nothing_given_again(tmp_path):
    setup = {"env_kwargs": {"g": 3.7}, "wrappers": ["TimeLimit(5)"], "eval_env_kwargs": {"g": 20.0}}
    first = Trainer("ppo", "Pendulum-v1", TINY_PPO, log_dir=tmp_path, **setup)
    first.train(16)
    resumed = Trainer.from_checkpoint(tmp_path)
    expected = first.evaluate(2, env=gymnasium.make("Pendulum-v1", g=20.0))
    assert resumed.evaluate(2).returns.tolist() == pytest.approx(expected.returns.tolist())
    assert resumed.train(16)["mean_length"] == 5
    with pytest.raises(CheckpointError, match=r"g=3\.7.*g=5"):
        Trainer.from_checkpoint(tmp_path, env_kwargs={"g": 5.0}).train(16)


def test_the_command_line_records_them_and_asks_again_for_code(canter, in_tmp_path):
    env, tax = ("--env", f"{FILE}:Shop"), ("--wrapper", f"{FILE}:Tax(rate=0.25)")
    given = ("--env-arg", "price=4", "--reset-option", "split=test", "--steps", "16", "--episodes", "1", "--out", "a")
    said = canter("train", "ppo", env[1], *FLAGS, *tax, *given)
    assert "Evaluated in Shop (price=4, Tax(rate=0.25), reset options split='test')\nEvaluated return: 90.0" in said
    assert json.loads((in_tmp_path / "a/run.json").read_text())["env_setup"]["env_kwargs"] == {"price": 4}
    assert "--wrapper" in canter("eval", "a", *env, status=2)
    assert "return: 90.0" in canter("eval", "a", *env, *tax, "--episodes", "1")
    other = ("--env-arg", "price=8", "--reset-option", "split=train", "--episodes", "1")
    assert "return: 18.0" in canter("eval", "a", *env, *tax, *other)
    assert "return: 90.0" in canter("resume", "a", *env, *tax, "--steps", "16")
    (in_tmp_path / "a/checkpoint.safetensors").unlink()
    assert "return: 90.0" in canter("resume", "a", *env, *tax)
    assert "Shop (price=4, Tax(rate=0.25)), evaluated in Shop (price=4" in canter("report", "a")
    assert "--env-arg needs KEY=VALUE" in canter("train", "ppo", env[1], "--env-arg", "price", status=2)
