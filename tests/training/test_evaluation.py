import functools
import json
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from canter import Callback, EvalCallback, InvalidHyperparameter, Trainer
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.probe_envs import Counter
from tests.support import TINY_PPO, Recorder, assert_same_tensors, saved


def test_evaluation_equals_a_plain_loop_in_the_real_env():
    trainer = Trainer("ppo", "Pendulum-v1", TINY_PPO | {"normalize_obs": True})
    trainer.train(64)
    env, returns = gymnasium.make("Pendulum-v1"), []
    for seed in range(5, 23):
        obs, policy, total = env.reset(seed=seed)[0], trainer.policy(), 0
        for _ in range(200):
            obs, reward, *_ = env.step(policy.act(obs))
            total += reward
        returns.append(total)
    expected = [np.mean(returns), np.std(returns), min(returns), max(returns), 200, 18, 0]
    result = trainer.evaluate(n_episodes=18, seed=5)
    assert list(result.values()) == pytest.approx(expected, rel=1e-3)
    assert result["mean_reward"] == result.mean_reward


def test_parallel_evaluation_does_not_favour_short_episodes():
    envs = SyncVectorEnv([functools.partial(Counter, length) for length in (1, 99)])
    assert Trainer(Recorder(), envs).evaluate(10).mean_reward == 50


@pytest.mark.parametrize(
    "make_env", [lambda: "CartPole-v1", lambda: gymnasium.make("CartPole-v1")], ids=["id", "object"]
)
def test_breaks_evaluations_and_predictions_change_nothing(make_env, tmp_path):
    class Meddle(Callback):
        every = 48

        def on_step(self, trainer, metrics):
            trainer.evaluate(2, deterministic=False)
            trainer.predict(np.ones(4), deterministic=False)

    config = TINY_PPO | {"n_envs": 1, "normalize_obs": True, "normalize_reward": True, "schedule_steps": 4000}
    plain, broken_up = Trainer("ppo", make_env(), config), Trainer("ppo", make_env(), config, callbacks=[Meddle()])
    plain.train(1600)
    for steps in (8, 792, 800):
        broken_up.train(steps)
    assert_same_tensors(saved(broken_up, tmp_path)[1], saved(plain, tmp_path)[1])


def test_an_env_that_cannot_be_copied_is_borrowed_and_its_episode_restarted():
    env = Counter(20)
    env.handle = threading.Lock()
    trainer = Trainer(Recorder(n_steps=4), env)
    trainer.train(4)
    assert trainer.evaluate(1).mean_reward == 20
    trainer.train(4)
    assert trainer.state.batch.obs.ravel().tolist() == [0, 1, 2, 3] and trainer.state.batch.first[0]


def test_a_function_that_returns_the_training_env_does_not_get_it_closed():
    env = Counter(20)
    env.close = lambda: pytest.fail("closed")
    trainer = Trainer(Recorder(n_steps=4), lambda: env)
    trainer.train(4)
    trainer.evaluate(1)
    trainer.train(4)
    assert trainer.state.batch.obs.ravel().tolist() == [0, 1, 2, 3]


def test_an_eval_callback_starts_afresh_for_another_call_or_trainer():
    callback = EvalCallback(8, n_episodes=1, env=scripted(9, 1, 1, 2, 1), patience=1)
    trainer = Trainer(Recorder(), Counter(), callbacks=[callback])
    assert [trainer.train(800)["step"] for _ in range(2)] == [16, 24]
    Trainer(Recorder(), Counter(), callbacks=[callback]).train(800)
    assert (callback.best_reward, len(callback.history)) == (2, 2)


def test_an_endless_episode_is_cut_off_with_a_warning():
    with pytest.warns(UserWarning, match="max_steps=50"):
        result = Trainer(Recorder(), Counter(-1)).evaluate(3, max_steps=50)
    assert (result.mean_length, result.n_episodes, result.n_cut_off) == (50, 3, 3)


@pytest.mark.parametrize(("length", "expected"), [(-1, (50, 1, 1)), (49, (49, 10, 0))])
def test_by_default_an_endless_env_is_played_once_and_shows_progress(length, expected, monkeypatch, capsys, recwarn):
    monkeypatch.setattr("canter.inference.evaluation.MAX_STEPS", 50)
    monkeypatch.setattr("canter.runs.progress._SECONDS_BETWEEN_LINES", 0)
    result = Trainer(Recorder(), Counter(length), progress=True).evaluate()
    assert (result.mean_length, result.n_episodes, result.n_cut_off) == expected
    assert "Evaluating episode 1 of 10: step 49/50" in capsys.readouterr().err


def scripted(*returns):
    """An evaluation env whose episodes pay these returns in turn."""
    remaining = iter(returns)

    class Scripted(Counter):
        def __init__(self):
            super().__init__(1, reward=float(next(remaining)))

    return Scripted


def test_callbacks_run_on_their_own_steps():
    class Note(Callback):
        every = 20

        def on_start(self, trainer):
            calls.append("start")

        def on_step(self, trainer, metrics):
            calls.append(metrics["step"])

        def on_end(self, trainer, metrics):
            calls.append("end")
            trainer.log(calls=len(calls))

    calls = []
    trainer = Trainer(Recorder(n_steps=8), Counter(), callbacks=[Note()])
    trainer.train(50)
    assert trainer.train(24)["calls"] == 8
    assert calls == ["start", 24, 40, "end", "start", 64, 80, "end"]


def test_the_best_policy_is_kept_across_a_resume_and_patience_stops_training(tmp_path):
    callback = EvalCallback(8, n_episodes=1, env=scripted(1, 5, 2, 5), patience=2)
    Trainer(Recorder(), Counter(), callbacks=[callback], log_dir=tmp_path).train(800)
    assert [(step, result.mean_reward) for step, result in callback.history] == [(8, 1), (16, 5), (24, 2), (32, 5)]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["eval_mean_reward"] for row in rows] == [1, 5, 2, 5]

    for score, expected in ((4, (2, 5)), (6, (6, 6))):
        callback = EvalCallback(8, n_episodes=1, env=scripted(score))
        Trainer.from_checkpoint(tmp_path, Counter(), Recorder, callbacks=[callback]).train(8)
        best = CHECKPOINT_FILE.read(tmp_path / "best.safetensors")[0]
        assert (best.iterations, best.score) == expected

    with pytest.raises(InvalidHyperparameter, match="another run's checkpoint"):
        Trainer(Recorder(), Counter(), callbacks=[EvalCallback(best_path=tmp_path / "best.safetensors")]).train(8)


def test_training_stops_at_a_return():
    trainer = Trainer(Recorder(), Counter(), callbacks=[EvalCallback(8, n_episodes=1, env=scripted(1, 7), stop_at=7)])
    assert trainer.train(800)["eval_mean_reward"] == 7
    assert trainer.num_timesteps == 16
