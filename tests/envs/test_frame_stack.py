import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation

from canter import DimensionMismatch, EnvError, InvalidHyperparameter, Trainer, load_dataset
from canter.envs.frame_stack import stacked_space
from canter.envs.source import EnvSource
from tests.envs.shop import JaxShop, Shop
from tests.support import TINY_PPO, slow


def vector(mode):
    return VectorWrapper(SyncVectorEnv([Shop] * 2, autoreset_mode=mode))


@pytest.mark.parametrize("env", [Shop, JaxShop, *(functools.partial(vector, mode) for mode in AutoresetMode)])
def test_a_stack_holds_the_latest_frames_of_its_own_episode(env):
    envs, actions = EnvSource(env, n_frames=3).open(2), np.zeros((2, 1), np.float32)
    seen, finals = [envs.reset_all(0)[1, :, 0].tolist()], []
    while len(finals) < 4:
        is_idle = envs.resetting is not None and envs.resetting[1]
        step = envs.step(actions)
        finals += [] if is_idle else [step.final_obs[1, :, 0].tolist()]
        seen += [] if envs.resetting is not None and envs.resetting[1] else [step.obs[1, :, 0].tolist()]
    assert finals == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]]
    assert seen == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]


def test_categories_stay_categories_and_a_mask_is_not_stacked():
    mask = spaces.MultiBinary(3)
    given = spaces.Dict({"a": spaces.Discrete(4, start=1), "b": spaces.MultiDiscrete([2, 3]), "action_mask": mask})
    parts = {"a": spaces.MultiDiscrete([4, 4], start=[1, 1]), "b": spaces.MultiDiscrete([[2, 3]] * 2)}
    assert stacked_space(given, 2) == spaces.Dict(parts | {"action_mask": mask})


@pytest.mark.parametrize("name", ["Pendulum-v1", slow("Taxi-v4")])
def test_a_policy_stacks_frames_as_gymnasium_does(name, tmp_path):
    trainer = Trainer("ppo", name, TINY_PPO | {"frame_stack": 3}, log_dir=tmp_path)
    trainer.train(32)
    loaded = Trainer.from_checkpoint(tmp_path)
    policy, env, total = loaded.policy(), FrameStackObservation(gymnasium.make(name), 3), 0.0
    (stack, info), is_over = env.reset(seed=0), False
    while not is_over:
        action = policy.act(stack[-1], action_mask=info.get("action_mask"))
        np.testing.assert_equal(action, loaded._inference.predict(stack, True, (0,), info.get("action_mask")))
        stack, reward, terminated, truncated, info = env.step(action)
        total, is_over = total + reward, terminated or truncated
    assert loaded.evaluate(1).mean_reward == pytest.approx(total, rel=1e-5)
    with pytest.raises(InvalidHyperparameter, match=r"policy\(\)"):
        loaded.predict(stack[-1])
    with pytest.raises(DimensionMismatch, match="stacks the frames itself"):
        policy.act(stack, action_mask=info.get("action_mask"))


def test_a_stacking_policy_is_recorded_in_single_frames_and_gives_values_of_stacks(canter):
    trainer = Trainer("ppo", "CartPole-v1", TINY_PPO | {"frame_stack": 2})
    trainer.train(16)
    trainer.save("a.safetensors")
    canter("collect", "a.safetensors", "data/a-v0", "--episodes", "3")
    data = load_dataset("data/a-v0")
    assert data.observation_space.shape == (4,) and data.rewards.sum() == trainer.evaluate(3).returns.sum()
    assert '"value"' in canter("values", "a.safetensors", "[[0, 0, 0, 0], [0, 0, 0, 1]]")


def test_an_env_that_stacks_already_is_refused():
    with pytest.raises(EnvError, match="stacks 2 frames already"):
        Trainer("ppo", lambda: FrameStackObservation(Shop(), 2), {"frame_stack": 2})
