import sys

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from canter import EnvError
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
