import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from canter import EnvError, EvalCallback, Trainer
from canter.envs.infos import column_of
from canter.training.episodes import EpisodeLog
from tests.envs.shop import JaxShop, Shop
from tests.reports.folders import write_run
from tests.support import TINY_PPO, slow

KEYS = ["profit", "books.days"]


def wrapped_vector(mode):
    return VectorWrapper(SyncVectorEnv([Shop] * 2, autoreset_mode=mode))


def stable_baselines():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    return VecMonitor(DummyVecEnv([Shop] * 2))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Shop, {}),
        (Shop, {"env_workers": 1}),
        *[(functools.partial(wrapped_vector, mode), {}) for mode in AutoresetMode],
        (stable_baselines, {}),
    ],
)
def test_the_last_info_of_each_episode_reaches_metrics_and_evaluations(env, options):
    with Trainer("ppo", env, TINY_PPO, info_keys=KEYS, **options) as trainer:
        metrics, result = trainer.train(48), trainer.evaluate(8)
    assert metrics["info/profit"] == 6 and metrics["info/books.days"] == 3
    assert metrics["success_rate"] == pytest.approx(0.25, abs=0.0 if metrics["episodes"] == 16 else 0.08)
    assert result.returns.tolist() == [3] * 8 and result.lengths.tolist() == [3] * 8
    assert result.infos["profit"].tolist() == [6] * 8 and result["info/books.days"] == 3
    assert result.infos["is_success"].tolist() == [1, 0, 0, 0] * 2 and result.success_rate == 0.25


@pytest.mark.parametrize("loop", ["compiled", slow("host")])
def test_a_jax_env_reports_its_sixth_value(loop):
    trainer = Trainer("ppo", JaxShop, TINY_PPO, info_keys=KEYS, loop=loop)
    metrics, result = trainer.train(320), trainer.evaluate(200)
    assert (metrics["info/profit"], metrics["info/books.days"]) == (6, 3) and 0.1 < metrics["success_rate"] < 0.4
    assert result.infos["profit"].tolist() == [6] * 200 and 0.15 < result.success_rate < 0.35


def test_an_env_that_reports_nothing_has_no_such_metrics():
    trainer = Trainer("ppo", "CartPole-v1", TINY_PPO)
    assert not [name for name in trainer.train(160) if "success" in name or "info" in name]
    result = trainer.evaluate(2)
    assert result.success_rate is None and result.infos == {} and len(dict(result)) == 7


def test_a_key_that_is_absent_or_no_number_is_named():
    with pytest.raises(EnvError, match=r"'proft'.*'profit'"):
        Trainer("ppo", JaxShop, TINY_PPO, info_keys="proft").train(16)
    with pytest.raises(EnvError, match=r"info\['name'\] must be one number.*'shop'"):
        Trainer("ppo", Shop, TINY_PPO, info_keys="name").train(16)
    with pytest.warns(UserWarning, match=r"\['proft'\].*'profit'"):
        assert "info/proft" not in Trainer("ppo", Shop, TINY_PPO, info_keys="proft").train(48)


def test_an_absent_flag_is_false_and_an_absent_number_is_left_out():
    episodes = [{"crashed": 1.0, "speed": 3.0}, {}, {"speed": 6.0}]
    assert column_of(episodes, "crashed").tolist() == [1, 0, 0]
    np.testing.assert_equal(column_of(episodes, "speed"), [3, np.nan, 6])
    log = EpisodeLog()
    log.extend(np.zeros(3), np.ones(3, int), episodes)
    assert (log.summary()["info/crashed"], log.summary()["info/speed"]) == (pytest.approx(1 / 3), 4.5)
    log.extend(np.zeros(100), np.ones(100, int))
    assert log.summary()["info/crashed"] == 0 and "info/speed" not in log.summary()


def test_a_resumed_run_reports_as_it_did(tmp_path):
    first = Trainer(
        "ppo", Shop, TINY_PPO, info_keys="profit", log_dir=tmp_path, callbacks=EvalCallback(48, n_episodes=4)
    )
    metrics = first.train(48)
    assert (metrics["eval_info/profit"], metrics["eval_success_rate"]) == (6, 0.25)
    resumed = Trainer.from_checkpoint(tmp_path, Shop)
    assert resumed._run.episodes.summary()["success_rate"] == 0.25 and resumed.train(16)["info/profit"] == 6


def test_a_team_reports_the_mean_over_its_agents_or_one_by_name():
    from mpe2 import simple_spread_v4

    def make():
        env = simple_spread_v4.parallel_env(max_cycles=2)
        step = env.step
        env.step = lambda actions: (*step(actions)[:4], {f"agent_{i}": {"load": i * i} for i in range(3)})
        return env

    result = Trainer("mappo", make, {"n_envs": 1}, info_keys=["load", "agent_2.load"]).evaluate(1)
    assert (result["info/load"], result["info/agent_2.load"]) == (pytest.approx(5 / 3), 4)


def test_commands_and_reports_show_them(canter, in_tmp_path):
    env = f"{__file__.replace('test_infos', 'shop')}:Shop"
    flags = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]
    said = canter("train", "ppo", env, *flags, "--steps", "16", "--info-key", "profit", "--episodes", "4", "--out", "a")
    assert "Mean info/profit: 6\nSuccess rate: 25.0%" in said
    each = ("eval", "a", "--env", env, "--episodes", "2", "--per-episode", "--info-key", "books.days")
    second = {"episode": 1, "return": 3, "length": 3, "info/books.days": 3, "info/is_success": 0}
    assert json.loads(canter(*each, "--json"))["episodes"][1] == second
    assert canter(*each).startswith("episode 0  return 3  length 3  info/books.days 3  info/is_success 1\n")
    assert "final_info/profit 6; final_success_rate 0.25" in canter("report", "a", "--out", "report")
    assert "<th>final_success_rate</th>" in (in_tmp_path / "report/report.html").read_text()


def test_a_report_counts_a_run_with_no_success_and_says_which_lack_a_number(canter, in_tmp_path):
    own = {"final_success_rate": 1, "final_info/lap": 9}
    for seed, more in enumerate([own, {}]):
        write_run(in_tmp_path / "all" / str(seed), [{"step": 1, "final_mean_reward": 2, **more}], seed=seed)
    assert "final_info/lap 9 in the 1 of 2 runs that have it; final_success_rate 0.5" in canter("report", "all")


def test_a_time_limit_ends_an_episode_with_its_info():
    trainer = Trainer("ppo", lambda: gymnasium.wrappers.TimeLimit(Shop(), 2), TINY_PPO, info_keys="profit")
    assert trainer.evaluate(1).infos["profit"].tolist() == [4]
