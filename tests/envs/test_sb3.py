import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor

from canter import EnvError, Trainer
from canter.envs.source import EnvSource
from tests.envs.collecting import collect
from tests.envs.suite_envs import Game, Walk, frozen_normalizer

pytestmark = pytest.mark.filterwarnings("ignore:.*already wrapped with a `Monitor`")
KINDS = {"bare": lambda envs: envs, "monitored": sb3.VecMonitor}
each_kind = pytest.mark.parametrize("wrap", KINDS.values(), ids=KINDS)


def walks():
    return sb3.DummyVecEnv([functools.partial(Walk, cut_off=False), functools.partial(Walk, cut_off=True)])


def check_walks(steps, episodes):
    assert steps.obs["observation"][:, :, 0].T.tolist() == [[0, 1, 2] * 2] * 2
    assert steps.next_obs["observation"][:, :, 0].T.tolist() == [[1, 2, 3] * 2] * 2
    assert steps.terminated.T.tolist() == steps.truncated.T.tolist()[::-1] == [[False, False, True] * 2, [False] * 6]
    assert steps.action.T.tolist() == [[0, 1, 0] * 2] * 2  # The only legal ones.
    assert list(episodes) == [(7.5, 3)] * 4


@each_kind
def test_final_observations_ends_and_masks_are_the_members_own(wrap):
    check_walks(*collect(wrap(walks()), 6))


def test_a_stack_of_frames_ends_with_the_final_one():
    steps, _ = collect(sb3.VecFrameStack(walks(), 2), 4)
    assert steps.obs["observation"][:, 0].tolist() == [[0, 0], [0, 1], [1, 2], [0, 0]]
    assert steps.next_obs["observation"][:, 1].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]


@each_kind
def test_the_seed_reaches_each_member(wrap):
    source = EnvSource(wrap(make_vec_env("CartPole-v1", 2, seed=99)))
    assert (source.name, source.variant, source.fixed_n_envs) == ("CartPole-v1", "", 2)
    expected = [gymnasium.make("CartPole-v1").reset(seed=seed)[0] for seed in (5, 6)]
    np.testing.assert_array_equal(source.open(2).reset_all(5), expected)


def games():
    return sb3.DummyVecEnv([lambda: ClipRewardEnv(EpisodicLifeEnv(Monitor(Game())))] * 2)


@each_kind
def test_returns_are_whole_games_before_clipping(wrap):
    steps, episodes = collect(wrap(games()), 16)
    assert steps.reward.max() == 1 and steps.terminated.sum() == 12
    assert [total for total, _ in episodes] == [Game.SCORE] * 4


@each_kind
def test_an_evaluation_plays_whole_games_whatever_was_played_before(wrap):
    envs = wrap(games())
    envs.reset()
    envs.step([0, 0])
    result = Trainer("ppo", envs, {"hidden_sizes": []}).evaluate(2)
    assert (result.min_reward, result.max_reward, result.mean_length) == (Game.SCORE, Game.SCORE, 7)


def test_a_vec_monitors_record_counts_where_a_wrapper_round_it_changes_rewards():
    class Halved(sb3.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            obs, rewards, *rest = self.venv.step_wait()
            return obs, rewards / 2, *rest

    steps, episodes = collect(Halved(sb3.VecMonitor(walks())), 3)
    assert steps.reward.max() == 1.25 and list(episodes) == [(7.5, 3)] * 2


class InPlace(Walk):
    observation_space = spaces.Box(0, 255, (1,), np.uint8)

    def __init__(self, stride):
        super().__init__(cut_off=True)
        self.stride, self.obs = stride, np.zeros(1, int)

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, super().reset()[1]

    def step(self, action):
        self.obs += self.stride
        return self.obs, *super().step(action)[1:]


@each_kind
def test_a_members_observation_is_copied_and_never_wraps_round(wrap):
    envs = wrap(sb3.DummyVecEnv([lambda: InPlace(1)]))
    assert collect(envs, 3)[0].next_obs["observation"].ravel().tolist() == [1, 2, 3]
    assert type(envs.unwrapped.envs[0]) is InPlace and "step_wait" not in vars(envs.unwrapped)
    with pytest.raises(EnvError, match=r"^Env 1 failed in step: its observation holds 300"):
        collect(wrap(sb3.DummyVecEnv([lambda: InPlace(1), lambda: InPlace(100)])), 3)


def test_vec_normalize_is_refused_with_the_keys_that_replace_it():
    with pytest.raises(EnvError, match=r"VecNormalize keeps statistics.*normalize_obs=True and normalize_reward=True"):
        EnvSource(sb3.VecMonitor(sb3.VecNormalize(walks())))


@pytest.mark.extended
def test_workers_from_start_to_death():
    """In one test, since each worker takes seconds to import PyTorch."""
    envs = sb3.SubprocVecEnv([functools.partial(frozen_normalizer, cut_off) for cut_off in (False, True)])
    check_walks(*collect(envs, 6))

    source, draws = EnvSource(envs), []
    assert source.variant.count("NormalizeReward") == 2 and "cut_off=True" in source.variant
    batch = source.open(2)
    for seed in (1, 1, 2):
        batch.reset_all(seed)
        draws.append(envs.get_attr("drawn"))
    assert draws[0] == draws[1] != draws[2] and len(set(draws[0])) == 2

    envs.set_attr("update_running_mean", True, 0)
    with pytest.raises(EnvError, match="NormalizeReward keeps statistics"):
        EnvSource(envs)

    with pytest.raises(EnvError, match="Env 1 failed in step: its process ended"):
        batch.step(np.array([0, 1]))
    assert not any(process.is_alive() for process in envs.processes)


@pytest.mark.extended
def test_the_zoos_atari_stack_reports_the_games_own_scores():
    gymnasium.register_envs(ale_py)
    envs = sb3.VecTransposeImage(sb3.VecFrameStack(make_atari_env("SpaceInvadersNoFrameskip-v4"), 4))
    assert EnvSource(envs).spec.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    steps, episodes = collect(envs, 800, choose=lambda seen: np.ones(1, np.int32))
    assert [total for total, _ in episodes] == envs.env_method("get_episode_rewards")[0] != []
    assert steps.terminated.sum() >= 3 * len(episodes) and episodes[0][0] > steps.reward.sum()
