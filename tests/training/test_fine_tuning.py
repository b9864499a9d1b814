"""A run's record says nothing of another env, and each evaluation has its own."""

import gymnasium
import pytest

from canter import Callback, CheckpointError, EvalCallback, InvalidHyperparameter, Trainer
from canter.runs.folder import RunFolder
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.probe_envs import Corridor, Counter
from tests.support import TINY_PPO, Recorder, last_batch


def paying(reward):
    """Envs that neither their name nor their variant tells apart."""

    def make():
        env = Counter(2)
        env.step = lambda action, step=env.step: (lambda obs, _, *rest: (obs, reward, *rest))(*step(action))
        return env

    return make


class Generous(Counter):
    def __init__(self):
        super().__init__(2, reward=100.0)


@pytest.fixture
def folder(tmp_path):
    """A run on `Generous`, with a best policy."""
    Trainer(Recorder(), Generous, callbacks=[EvalCallback(8, n_episodes=1)], log_dir=tmp_path / "old").train(16)
    return tmp_path / "old"


def test_a_new_folder_starts_with_no_episodes_and_no_best_score(tmp_path):
    best = {"n_episodes": 1, "best_path": tmp_path / "best"}
    Trainer(Recorder(), paying(100.0), callbacks=[EvalCallback(8, **best)], log_dir=tmp_path / "old").train(16)
    options = {"log_dir": tmp_path / "new", "overwrite": True}
    metrics = Trainer.from_checkpoint(tmp_path / "old", paying(-1.0), Recorder, **options).train(8)
    assert (metrics["mean_reward"], metrics["episodes"]) == (-2, 4)
    options["callbacks"] = [EvalCallback(8, **best)]
    with pytest.raises(InvalidHyperparameter, match="another run's checkpoint"):
        Trainer.from_checkpoint(tmp_path / "old", paying(-1.0), Recorder, **options).train(8)


def test_a_new_folder_drops_the_half_played_episodes_of_a_jax_env(tmp_path):
    trainer = Trainer(Recorder(n_steps=1), Corridor("discrete"), log_dir=tmp_path / "old")
    trainer.train(1)
    tuned = Trainer.from_checkpoint(tmp_path / "old", Corridor("discrete"), Recorder, log_dir=tmp_path / "new")
    assert [tuned.train(1)["episodes"] for _ in range(2)] == [0, 1]


def test_another_env_starts_with_no_episodes_and_no_replay(tmp_path):
    trainer = Trainer(Recorder(window=1), Generous)
    trainer.train(16)
    trainer.save(tmp_path / "file")
    tuned = Trainer.from_checkpoint(tmp_path / "file", Counter, Recorder)
    metrics = tuned.train(8)
    assert (metrics["mean_reward"], metrics["episodes"]) == (2, 4)
    assert set(last_batch(tuned).reward.ravel()) == {1}


def test_a_variant_has_no_preset(tmp_path, monkeypatch):
    preset = {Recorder.name: {"CartPole-v1": {"gamma": 0.5, "total_timesteps": 8}}}
    monkeypatch.setattr("canter.algorithms.registry.presets", lambda: preset)
    for arguments, expected in (({}, (0.5, 8)), ({"sutton_barto_reward": True}, (0.99, 100_000))):
        Trainer(Recorder, gymnasium.make("CartPole-v1", **arguments), log_dir=tmp_path, overwrite=True)
        facts, config = RunFolder(tmp_path).read_description()
        assert (config["gamma"], config["total_timesteps"]) == expected
        assert facts.env_variant.partition("=")[0] == "".join(arguments)


def test_a_variant_does_not_go_on_in_anothers_folder(tmp_path):
    Trainer(Recorder(), Counter(2), log_dir=tmp_path).train(8)
    with pytest.raises(CheckpointError, match=r"would go on with Counter \(length=3\)"):
        Trainer.from_checkpoint(tmp_path, Counter(3), Recorder).train(8)


def test_a_best_score_is_not_compared_with_another_envs(folder):
    before = (folder / "best.safetensors").read_bytes()
    with pytest.raises(InvalidHyperparameter, match="best policy in Generous, and this EvalCallback plays in Counter"):
        Trainer.from_checkpoint(folder, Generous, Recorder, callbacks=[EvalCallback(8, env=Counter)]).train(8)
    assert (folder / "best.safetensors").read_bytes() == before


def test_a_run_that_starts_from_its_folders_best_policy_scores_it_again(folder):
    options = {"callbacks": [callback := EvalCallback(8, n_episodes=1)], "log_dir": folder, "overwrite": True}
    Trainer.from_checkpoint(folder / "best.safetensors", Counter, Recorder, **options).train(8)
    best = CHECKPOINT_FILE.read_header(folder / "best.safetensors")
    assert (callback.best_reward, best.score, best.iterations) == (2, 2, 1)


def test_each_evaluation_has_its_own_metric_and_best_file(tmp_path):
    class Holder(Callback):
        every, held = 8, EvalCallback(n_episodes=1, env=paying(4.0))
        on_start, on_step = held.on_start, held.on_step

    first, second = (EvalCallback(8, n_episodes=1, env=paying(reward)) for reward in (1.0, 2.0))
    named = EvalCallback(8, n_episodes=1, env=paying(3.0), name="hard")
    Trainer(Recorder(), Counter, callbacks=[named, first, second, Holder()], log_dir=tmp_path).train(8)
    (row,) = RunFolder(tmp_path).read_metrics()
    assert [row[f"eval_{name}mean_reward"] for name in ("", "2_", "hard_", "3_")] == [2, 4, 6, 8]
    scores = {file.stem: CHECKPOINT_FILE.read_header(file).score for file in tmp_path.glob("best*")}
    assert scores == {"best": 2, "best_eval_2": 4, "best_eval_hard": 6, "best_eval_3": 8}
    Trainer(Recorder(), Counter, log_dir=tmp_path, overwrite=True)
    assert not list(tmp_path.glob("best*"))


@pytest.mark.parametrize("shared", [{"name": "twice"}, {"best_path": "twice"}])
def test_evaluations_that_would_share_a_metric_or_a_file_are_refused(shared, in_tmp_path):
    with pytest.raises(InvalidHyperparameter, match="same name or best_path"):
        Trainer(Recorder(), Counter, callbacks=[EvalCallback(**shared), EvalCallback(**shared)]).train(8)


@pytest.mark.extended
def test_resume_keeps_every_evaluation_and_logs_a_final_one(canter, in_tmp_path):
    callbacks = [EvalCallback(16, n_episodes=1, env="CartPole-v1"), *(EvalCallback(16, max_steps=n) for n in (2, 3))]
    with pytest.warns(UserWarning, match="cut off"):
        Trainer("ppo", "CartPole-v1", TINY_PPO, callbacks=callbacks, log_dir="run").train(16)
        output = canter("resume", "run", "--steps", "16", "--episodes", "3")
    *_, last, final = RunFolder(in_tmp_path / "run").read_metrics()
    assert (last["eval_2_mean_reward"], last["eval_3_mean_reward"], last["eval_3_cut_off"]) == (2, 3, 10)
    assert "eval_mean_reward" not in last
    score = Trainer.from_checkpoint("run").evaluate(3).mean_reward
    assert final == {"step": 32, "final_mean_reward": score, "final_mean_length": score, "final_episodes": 3}
    assert f"Evaluated return: {score:.1f}" in output and "best_eval_3.safetensors" in output
