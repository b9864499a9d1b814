import functools

import envpool
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import VectorWrapper

from canter import EnvError
from canter.envs.adapters.env_pool import Pool
from canter.envs.source import EnvSource, share_an_env
from tests.envs.collecting import collect

pytestmark = pytest.mark.filterwarnings("error:.*seed", "ignore:.*precision lowered")


def cartpoles(**options):
    return envpool.make_gymnasium("CartPole-v1", num_envs=3, num_threads=1, **options)


@pytest.mark.parametrize("wrap", [lambda pool: pool, VectorWrapper], ids=["bare", "wrapped"])
def test_no_step_spans_a_reset(wrap):
    steps, episodes = collect(wrap(cartpoles(max_episode_steps=2)), 8)
    assert set(episodes) == {(2, 2)} and len(episodes) == 12
    assert steps.truncated.T.tolist() == [[False, True] * 4] * 3 and not steps.terminated.any()
    # A cart starts within 0.05 of rest, and each push to the left takes 0.195 from its speed.
    np.testing.assert_allclose(steps.obs[::2, :, 1], 0, atol=0.05)
    np.testing.assert_allclose(steps.next_obs[..., 1] - steps.obs[..., 1], -0.195, atol=0.01)


def test_envs_that_end_apart_lose_no_step_and_follow_gymnasiums_physics():
    rng, calls = np.random.default_rng(0), []

    def choose(seen):
        calls.append(seen)
        return rng.integers(2, size=3, dtype=np.int32)

    steps, _ = collect(cartpoles, 100, choose=choose)
    assert len(calls) == 100 and 1 in steps.terminated.sum(axis=1)
    assert (np.abs(steps.obs[steps.first]) <= 0.05).all()
    real = gymnasium.make("CartPole-v1").unwrapped
    for place in np.ndindex(100, 3):
        real.reset()
        real.state = steps.obs[place].astype(float)
        obs, _, terminated, *_ = real.step(steps.action[place])
        np.testing.assert_allclose(steps.next_obs[place], obs, atol=1e-5)
        assert steps.terminated[place] == terminated


def test_a_board_games_masks_are_those_of_a_pool_left_to_reset_itself(monkeypatch):
    monkeypatch.setattr(Pool, "_seeded", lambda self, seed: self._envs)
    make = functools.partial(envpool.make_gymnasium, "Play2048-v1", num_envs=2, num_threads=1)
    steps, _ = collect(make, 600)
    assert 1 in steps.terminated.sum(axis=1)
    for index in range(2):
        pool, ids = make(), np.array([index])
        pool.reset()  # As Canter does, to look for a mask.
        info = pool.reset(ids)[1]
        for time in range(600):
            np.testing.assert_array_equal(steps.obs["action_mask"][time, index], info["legal_action_mask"][0])
            *_, ended, _, info = pool.step(steps.action[time, ids], ids)
            np.testing.assert_array_equal(steps.next_obs["action_mask"][time, index], info["legal_action_mask"][0])
            if ended[0]:
                info = pool.step(steps.action[time, ids], ids)[4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(cartpoles, batch_size=2), "asynchronous: batch_size=2 of num_envs=3"),
        (lambda: VectorWrapper(cartpoles(batch_size=2)), "asynchronous"),
        (functools.partial(envpool.make_dm, "CartPole-v1"), "must come from envpool.make_gymnasium"),
        (functools.partial(cartpoles, max_num_players=2), "up to 2 players"),
    ],
)
def test_other_kinds_of_pool_are_refused(make, message):
    for env in (make, make()):
        with pytest.raises(EnvError, match=message):
            EnvSource(env)


def starts(env, seed):
    source = EnvSource(env)
    with source.for_evaluation(3, source.open(3)) as envs:
        assert not share_an_env(envs, source.open(3)) and source.fixed_n_envs == 3
        return envs.reset_all(seed)


@pytest.mark.parametrize("give", [lambda: cartpoles, cartpoles], ids=["maker", "object"])
def test_evaluation_has_a_pool_of_its_own_in_which_episode_i_starts_from_seed_plus_i(give):
    first, again, later = (starts(give(), seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(first[1:], later[:2])
    assert len(np.unique(first[:, 0])) == 3


def test_both_the_pools_seed_and_the_runs_decide_the_episodes():
    found = [
        EnvSource(cartpoles(seed=own)).open(3).reset_all(run) for own, run in ((1, 0), (2, 0), (1, 9), ([1, 5, 6], 0))
    ]
    assert len(np.unique(found)) == np.size(found)


def test_evaluation_leaves_the_training_episodes_alone():
    found = []
    for n_steps in (0, 5):
        source, push = EnvSource(cartpoles()), np.zeros(3, int)
        (training := source.open(3)).reset_all(0)
        with source.for_evaluation(3, training) as envs:
            envs.reset_all(1)
            for _ in range(n_steps):
                envs.step(push)
        found.append(training.step(push).obs)
    np.testing.assert_array_equal(*found)


def invaders(**options):
    return envpool.make_gymnasium("SpaceInvaders-v5", num_threads=1, img_height=8, img_width=8, stack_num=1, **options)


@pytest.mark.parametrize(
    "wrap", [lambda pool: pool, pytest.param(VectorWrapper, marks=pytest.mark.extended)], ids=["bare", "wrapped"]
)
def test_every_life_is_played_and_the_return_is_the_games_own_score(wrap, monkeypatch):
    monkeypatch.setattr(Pool, "_seeded", lambda self, seed: self._envs)
    options, fire = {"episodic_life": True, "reward_clip": True}, np.ones(1, np.int32)
    pool, score, n_steps, n_lives, info = invaders(**options), 0, 0, 0, {"terminated": [False]}
    pool.reset()  # As Canter does, to look for a mask.
    pool.reset()
    while not info["terminated"][0]:
        *_, has_died, _, info = pool.step(fire)
        score, n_steps, n_lives = score + info["reward"][0], n_steps + 1, n_lives + has_died[0]
    n_steps -= n_lives - 1  # Those spent on a reset.
    steps, episodes = collect(wrap(invaders(**options)), n_steps, choose=lambda seen: fire)
    assert list(episodes) == [(score, n_steps)]
    assert steps.terminated.sum() == n_lives == 3 and 0 < steps.reward.sum() < score
