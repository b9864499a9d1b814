import sys

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from canter import EnvError, Trainer
from canter.envs.atari import RawId
from canter.envs.identity.variant import variant_of
from canter.envs.source import EnvSource


def test_an_id_gives_gymnasiums_preprocessing_and_the_games_own_score():
    source = EnvSource("ALE/SpaceInvaders-v5")
    assert (source.spec.observation_space, source.frame_stack) == (spaces.Box(0, 255, (4, 84, 84), np.uint8), 4)
    gymnasium.register_envs(ale_py)
    plain = wrappers.AtariPreprocessing(gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1))
    envs, frames, rewards = source.open(1), [plain.reset(seed=3)[0]] * 4, []
    np.testing.assert_array_equal(envs.reset_all(3)[0], frames)
    start = envs.reset_infos[0]["episode_frame_number"]
    for _ in range(100):
        step, (frame, reward, *_) = envs.step([1]), plain.step(1)
        frames.append(frame)
        rewards.append(reward)
        np.testing.assert_array_equal(step.obs[0], frames[-4:])
        assert step.rewards[0] == reward
    assert step.infos[0]["episode_frame_number"] - start == 400 and max(rewards) > 1


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
def test_a_missing_extra_gives_one_line_with_the_command(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EnvError, match=rf"^The env 'ALE/Pong-v5' needs {module} .*: pip install \"\.\[atari\]\"$"):
        EnvSource("ALE/Pong-v5")


@pytest.mark.parametrize(("name", "sticky"), [("PongNoFrameskip-v4", 0), ("Pong-v0", 0.25)])
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_older_ids_get_the_same_preprocessing_and_keep_their_own_rules(name, sticky):
    source = EnvSource(name)
    assert (source.spec.observation_space.shape, source.frame_stack, source.variant) == ((4, 84, 84), 4, "")
    envs = source.open(1)
    envs.reset_all(0)
    assert envs.step([0]).infos[0]["episode_frame_number"] - envs.reset_infos[0]["episode_frame_number"] == 4
    assert envs.envs[0].unwrapped.ale.getFloat("repeat_action_probability") == sticky


def test_a_retired_id_names_those_that_replace_it():
    with pytest.raises(EnvError, match=r"Use 'PongNoFrameskip-v4' or 'ALE/Pong-v5'"):
        EnvSource("PongDeterministic-v4")


def test_a_game_is_its_ids_env_only_with_the_ids_preprocessing():
    gymnasium.register_envs(ale_py)
    game = gymnasium.make("ALE/Pong-v5", frameskip=1)
    assert variant_of(game, game) == "no AtariPreprocessing, no FrameStackObservation(stack_size=4)"
    for options, expected in (({}, ""), ({"noop_max": 5}, "no AtariPreprocessing, AtariPreprocessing(noop_max=5)")):
        env = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game, **options), 4)
        assert variant_of(env, env) == expected


@pytest.mark.extended
def test_a_run_that_was_stored_on_an_older_ids_raw_screens_goes_on_with_them(tmp_path):
    config = {"n_envs": 1, "n_steps": 4, "batch_size": 4, "n_epochs": 1, "hidden_sizes": [], "encoder": "flat"}
    Trainer("ppo", RawId("PongNoFrameskip-v4"), config).save(tmp_path / "raw.safetensors")
    trainer = Trainer.from_checkpoint(tmp_path / "raw.safetensors")
    assert trainer.train(4)["step"] == 4 and trainer.predict(np.zeros((210, 160, 3), np.uint8)) in range(6)
