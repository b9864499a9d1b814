"""Wrappers with state, and returns on record."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor

from canter import Dataset, EnvError, Trainer
from canter.envs.source import EnvSource
from canter.inference.playing import Round
from tests.envs.collecting import WAYS, collect, collect_by, passed
from tests.envs.host_envs import Game, Giving, MaskedByMethod, OneLife, Sensor, as_in_cleanrl
from tests.support import slow

pytestmark = pytest.mark.filterwarnings("ignore:The env's NormalizeObservation is bypassed")
LEARNS = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 4, "hidden_sizes": [8], "learning_rate": 0.02}


def normalized():
    return as_in_cleanrl(Sensor())


class Bonus(gymnasium.RewardWrapper):
    """It only clips, until its bonus is set."""

    bonus = 0

    def reward(self, reward):
        return np.clip(reward, -10, 10) + self.bonus


class Holder(gymnasium.Env):
    """No wrapper: it has a simulator, and pays rewards of its own."""

    def __init__(self, env):
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        obs, _, terminated, truncated, _ = self.env.step(action)
        return obs, 2.0, terminated, truncated, {}


class Rebuilding(gymnasium.Wrapper):
    def __init__(self, make):
        super().__init__(make())
        self.make = make

    def reset(self, **options):
        self.env = self.make()
        return self.env.reset(**options)


def assert_raw(steps):
    assert set(steps.obs.ravel()) == {10, 30} and set(steps.reward.ravel()) == {0, 100}


@pytest.mark.parametrize("way", WAYS)
def test_normalising_wrappers_are_bypassed_wherever_they_run(way):
    assert_raw(collect_by(way, normalized, 20)[0])


def test_the_vector_wrappers_are_bypassed_too():
    def make():
        envs = wrappers.vector.NormalizeObservation(SyncVectorEnv([Sensor] * 2))
        envs = wrappers.vector.TransformObservation(envs, lambda obs: np.clip(obs, -10, 10))
        return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(envs), -10, 10)

    assert_raw(collect(make, 20)[0])
    with pytest.warns(UserWarning, match="Give predict the raw observations"):
        assert EnvSource(make).config == {"normalize_obs": True, "normalize_reward": True}


@pytest.mark.parametrize("way", ["maker", "object", slow("workers")])
def test_a_bypassed_wrapper_rounds_no_raw_value(way):
    def make():
        return as_in_cleanrl(Sensor(1.7e9))

    source = EnvSource(make() if way == "object" else make)
    assert source.spec_for(True).origins[0].item() - 1.7e9 in (10, 30)
    envs = source.open(2, workers=int(way == "workers"))
    assert set(envs.reset_all(0).ravel() - 1.7e9) <= {10, 30}
    source.release(envs)


def test_a_frozen_wrapper_stays():
    env = wrappers.NormalizeObservation(Sensor())
    env.obs_rms.mean, env.obs_rms.var, env.update_running_mean = 20.0, 100.0, False
    assert not EnvSource(env).config and set(collect(env, 20)[0].obs.ravel()) == {-1, 1}


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda x: wrappers.TransformObservation(wrappers.NormalizeObservation(x), np.tanh, None), "normalize_obs"),
        (lambda x: wrappers.TransformReward(wrappers.NormalizeReward(x), lambda r: r / 2), "normalize_reward"),
        (lambda x: Bonus(wrappers.NormalizeReward(x)), "normalize_reward"),
        (lambda x: wrappers.TransformReward(wrappers.NormalizeReward(x), lambda r: r + x.offset), "normalize_reward"),
        (
            lambda x: wrappers.TransformObservation(
                wrappers.NormalizeObservation(wrappers.FrameStackObservation(x, 2)), lambda o: o[::-1].clip(-9, 9), None
            ),
            "normalize_obs",
        ),
        (lambda x: Holder(wrappers.NormalizeReward(x)), "normalize_reward"),
        (lambda x: wrappers.ClipReward(wrappers.NormalizeReward(x), -1, 1), "normalize_reward"),
    ],
)
def test_a_wrapper_that_relies_on_normalised_values_is_refused(wrap, key):
    with pytest.raises(EnvError, match=f"Remove Normalize.*, and set {key}=True"):
        Trainer("ppo", lambda: wrap(Sensor()))


def test_a_dataset_beside_a_normalising_wrapper_is_refused():
    data = Dataset.from_arrays(np.ones((4, 1)), np.arange(4) % 2, np.ones(4), np.arange(4) % 2 == 1)
    with pytest.raises(EnvError, match="nothing says whether the dataset"):
        Trainer("bc", normalized, dataset=data)


@pytest.mark.parametrize(
    ("make", "config", "offset"),
    [(normalized, {}, 0), slow(lambda: Sensor(1.7e9), {"normalize_obs": True, "normalize_reward": True}, 1.7e9)],
    ids=["wrappers", "a Unix time"],
)
def test_evaluation_a_checkpoint_and_an_export_act_as_training_did(make, config, offset, tmp_path):
    trainer = Trainer("ppo", make, LEARNS | config)
    assert trainer.train(1600)["mean_reward"] > 180
    trainer.save(tmp_path / "run.safetensors")
    loaded, raw = Trainer.from_checkpoint(tmp_path / "run.safetensors", make), offset + np.array([[10.0], [30.0]])
    assert trainer.evaluate(8).mean_reward == loaded.evaluate(8).mean_reward == 200
    assert loaded.predict(raw).tolist() == [0, 1]
    if offset:
        loaded.export(tmp_path / "policy.onnx")
        assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": raw})[0].tolist() == [0, 1]


class Waiting:
    def reset(self):
        pass

    def act_on_whole(self, obs, reward):
        return np.zeros(len(reward), int)


@pytest.mark.parametrize("way", [*WAYS, "Monitor"])
def test_a_return_is_the_whole_games_own(way):
    recorder = Monitor if way == "Monitor" else wrappers.RecordEpisodeStatistics

    def make():
        return wrappers.ClipReward(OneLife(recorder(Game())), 0, 1)

    steps, episodes = collect_by(way, make, 12)
    assert (steps.reward == 1).all() and steps.terminated[1::2].all()
    assert list(episodes) == [(60, 6)] * 4
    source = EnvSource(passed(way, make))
    with source.for_evaluation(2, None) as envs:
        envs.reset_all(0), envs.step(np.zeros(2, int)), envs.step(np.zeros(2, int))
        assert list((played := Round(Waiting(), envs, 2, 0, 100)).moves())
        assert (played.returns.tolist(), played.lengths.tolist()) == ([60, 60], [6, 6])
    source.close()


def recorded_and_clipped():
    return wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Game()), 0, 1)


@pytest.mark.parametrize("way", ["maker", "next step", slow("async")])
def test_a_limit_outside_the_recorder_still_gives_the_true_return(way):
    assert list(collect_by(way, lambda: wrappers.TimeLimit(recorded_and_clipped(), 4), 8)[1]) == [(40, 4)] * 4


def test_the_recorder_and_the_mask_are_those_of_an_env_that_is_rebuilt_at_each_reset():
    assert list(collect(Rebuilding(recorded_and_clipped), 12)[1]) == [(60, 6)] * 2
    rebuilt, plain = (collect(env, 6)[0].obs["action_mask"] for env in (Rebuilding(MaskedByMethod), MaskedByMethod()))
    assert rebuilt.tolist() == plain.tolist()


def test_the_recorder_of_a_held_simulator_is_not_the_envs():
    assert list(collect(Holder(wrappers.RecordEpisodeStatistics(Game())), 6)[1]) == [(12, 6)]


@pytest.mark.parametrize("way", ["maker", "next step"])
@pytest.mark.parametrize("member", [lambda self, player: [1, 0], property(lambda self: 1 / 0), "stub"])
def test_an_action_masks_that_gives_no_mask_is_left_alone(member, way):
    def stub(self):
        raise NotImplementedError

    odd = type("Odd", (Game,), {"action_masks": stub if member == "stub" else member})
    assert collect_by(way, odd, 2)[0].obs.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("info", [[], (), ""])
def test_an_empty_info_may_be_of_another_type(info):
    assert list(collect(Giving(terminated=True, info=info), 3)[1]) == [(3, 3)]


def test_a_vector_envs_count_of_episodes_is_no_record():
    class Counting(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {"episode": 7}

    assert list(collect(Counting(SyncVectorEnv([Game])), 6)[1]) == [(60, 6)]


@pytest.mark.parametrize(("record", "expected"), [({"r": 9, "l": 3}, 9), (17, 3), ({"r": [1, 2]}, 3), ({"r": None}, 3)])
def test_an_env_may_write_the_record_itself(record, expected):
    assert list(collect(Giving(terminated=True, info={"episode": record}), 3)[1]) == [(expected, 3)]
