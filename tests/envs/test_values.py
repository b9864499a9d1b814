"""What an env gives is taken for what it means, or refused by name."""

import functools
import os
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from canter import EnvError, InvalidHyperparameter, Trainer, VecEnv, sweep
from canter.envs import JaxEnv
from canter.envs.values import BadValue, as_leaf
from tests.envs.collecting import collect
from tests.envs.host_envs import Giving, Scripted
from tests.probe_envs import OneState
from tests.support import TINY_PPO, Recorder, slow

BYTES = spaces.Box(0, 255, (2,), np.uint8)
WRONG = {
    "wraps": (BYTES, {"obs": np.array([300, 0])}, "observation holds 300, which is outside"),
    "negative": (BYTES, {"obs": np.array([0, -1])}, "observation holds -1, which is outside"),
    "fraction": (BYTES, {"obs": np.array([0.5, 0])}, "observation holds 0.5, but must hold whole numbers"),
    "choice": (spaces.Discrete(3), {"obs": 3}, r"observation holds 3, which is outside its space, Discrete\(3\)"),
    "choices": (spaces.MultiDiscrete([2, 9]), {"obs": np.array([2, 2])}, "observation holds 2, which is outside"),
    "bits": (spaces.MultiBinary(2), {"obs": np.int8([0, 2])}, "observation holds 2, which is outside"),
    "terminated": (BYTES, {"terminated": 0.5}, "terminated must be True or False, got 0.5"),
    "truncated": (BYTES, {"truncated": 2}, "truncated must be True or False, got 2"),
}


@pytest.mark.parametrize(
    ("space", "third", "message"),
    [
        *WRONG.values(),
        (spaces.Box(0, 1, (1,), bool), {"obs": [2]}, "observation holds 2"),
        (spaces.Box(0, 1, (1,)), {"obs": ["1"]}, r"observation must hold real numbers, got \['1'\]"),
        (spaces.Box(0, 1, (1,)), {"obs": np.array([1j])}, "observation must hold real numbers"),
        (None, {"reward": None}, "reward must hold real numbers, got None"),
        (None, {"reward": "1"}, "reward must hold real numbers"),
        (None, {"reward": np.ones(2)}, r"reward must be a single value, got \[1.0, 1.0\]"),
        (None, {"terminated": None}, "terminated must be True or False, got None"),
        (None, {"terminated": "False"}, "terminated must be True or False"),
        (None, {"truncated": np.zeros(2, bool)}, "truncated must be a single value"),
        (None, {"info": [1]}, "info must be a dict"),
        (None, {"more": 1}, "step must return .*, got 6 values"),
    ],
)
def test_an_error_names_the_value_the_env_and_the_step(space, third, message):
    with pytest.raises(EnvError, match=f"Env 1 failed in step: .*{message}.* This was at step 6\\.$"):
        collect(VecEnv([Giving(space), Giving(space, **third)]), 4)


@pytest.mark.parametrize(
    ("method", "old", "advice"),
    [
        ("reset", lambda self: 0, r"Define it as reset\(self, \*, seed=None, options=None\)"),
        ("step", lambda self, action: (0, 0.0, False, {}), "got 4 values. Replace the old Gym API's `done`"),
    ],
)
def test_an_env_with_the_old_gym_api_is_told_what_to_change(method, old, advice):
    old.__qualname__ = method
    with pytest.raises(EnvError, match=advice):
        collect(VecEnv([type("Old", (Giving,), {method: old})()]), 1)


@pytest.mark.extended
def test_a_workers_error_names_them_too():
    parent = os.getpid()
    with pytest.raises(EnvError, match=r"Env 1 failed in step: its observation holds 3.* at step 6"):
        collect(lambda: Giving(obs=3 * (os.getpid() != parent)), 4, workers=1)


class Changing(VectorWrapper):
    def __init__(self, space=None, **changes):
        super().__init__(SyncVectorEnv([functools.partial(Giving, space)] * 2))
        self.changes = changes

    def step(self, actions):
        names = ("obs", "reward", "terminated", "truncated", "info")
        return tuple((dict(zip(names, self.env.step(actions), strict=True)) | self.changes).values())


@pytest.mark.parametrize(("space", "third", "message"), WRONG.values(), ids=WRONG)
def test_a_vector_envs_values_are_checked(space, third, message):
    ((name, value),) = third.items()
    with pytest.raises(EnvError, match=f"Env 1 failed in step: .*{message}.* at step 2"):
        collect(Changing(space, **{name: np.stack([np.zeros_like(value), value])}), 1)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda x: np.array(x)[:, None], jnp.array])
def test_a_vector_envs_rewards_and_flags_mean_the_same_in_any_container(form):
    envs = Changing(reward=form([2, 3]), terminated=form([0, 0]), truncated=form([0.0, 1.0]))
    steps, episodes = collect(envs, 1)
    assert (steps.reward.tolist(), steps.truncated.tolist()) == ([[2, 3]], [[False, True]])
    assert not steps.terminated.any() and list(episodes) == [(3, 1)]


@pytest.mark.parametrize(
    "form",
    [float, Fraction, np.float16, lambda x: [x], lambda x: (x,), lambda x: np.full((1, 1), x), torch.tensor, jnp.array],
)
def test_rewards_flags_and_choices_mean_the_same_in_any_container(form):
    obs = form(2) if np.shape(form(2)) == () else 2
    steps, episodes = collect(Giving(obs=obs, reward=form(5), terminated=form(0), truncated=form(1)), 3)
    assert (steps.next_obs[2], steps.terminated[2], steps.truncated[2], list(episodes)) == (2, False, True, [(7, 3)])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32", "int64", "uint64"])
def test_a_whole_number_is_kept_exactly_or_refused(dtype):
    box, limits = spaces.Box(0, 1, (), dtype), np.iinfo(dtype)
    for value in (sign * 2**power + step for power in range(63) for sign in (1, -1) for step in (-1, 0)):
        for given in [value, *[float(value)] * (float(value) == value)]:
            if limits.min <= value <= limits.max:
                assert int(as_leaf(box, given)) == value
            else:
                with pytest.raises(BadValue, match=f"holds {value},"):
                    as_leaf(box, given)
    with pytest.raises(BadValue):
        as_leaf(box, float(limits.max + 1))


def test_an_action_does_not_wrap_round():
    envs = VecEnv([Scripted(spaces.Discrete(2), [0, 1], BYTES)])
    with pytest.raises(InvalidHyperparameter, match="actions holds 256"):
        envs.step([[256, 0]])


def test_wrappers_around_one_env_are_refused():
    env = Giving()
    for batch in (lambda: wrappers.TimeLimit(env, 9), lambda: VectorWrapper(SyncVectorEnv([lambda: env] * 2))):
        with pytest.raises(InvalidHyperparameter, match="same env object twice"):
            collect(batch, 1)


def test_an_evaluation_in_the_one_shared_env_restarts_its_training_episode():
    env = Giving(truncated=True)
    trainer = Trainer(Recorder(n_steps=2), lambda: wrappers.TimeLimit(env, 9), {"n_envs": 1})
    trainer.train(2)
    assert trainer.evaluate(1).mean_length == 3 and trainer.train(4)["mean_length"] == 3


class GivingInJax(JaxEnv):
    action_space = spaces.Discrete(2)

    def __init__(self, space, first=None, **third):
        self.observation_space, self.third = space, third
        self.first = np.zeros(space.shape, space.dtype) if first is None else first

    def reset(self, key):
        return 0, self.first

    def step(self, key, count, action):
        sound = {"obs": np.zeros_like(self.first), "reward": 1.0, "terminated": False, "truncated": False}
        return count + 1, *(jnp.where(count == 2, self.third[k], x) if k in self.third else x for k, x in sound.items())


def jax_cases():
    quick = {("wraps", "compiled"), ("choice", "host"), ("terminated", "compiled")}
    pairs = [(name, loop) for name in WRONG for loop in ("compiled", "host")]
    return [pair if pair in quick else slow(*pair) for pair in pairs]


@pytest.mark.parametrize(("name", "loop"), jax_cases())
def test_a_jax_envs_values_are_checked(name, loop):
    space, third, message = WRONG[name]
    env = GivingInJax(space, np.zeros(space.shape, np.float32 if name == "fraction" else np.int32), **third)
    trainer = Trainer("a2c", env, {"n_envs": 2, "n_steps": 2, "hidden_sizes": [2]}, loop=loop)
    with pytest.raises(EnvError, match=f"Env 0 failed in step: .*{message}.* This was at step 6\\.") as caught:
        trainer.train(40)
    assert trainer.num_timesteps == 4, caught.value


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_a_jax_envs_first_observation_is_checked(loop):
    with pytest.raises(EnvError, match="Env 0 failed in reset: its observation holds 7"):
        Trainer("a2c", GivingInJax(spaces.Discrete(3), 7), {"hidden_sizes": [2]}, loop=loop).train(1)


@pytest.mark.extended
def test_a_stacked_sweep_checks_them_too():
    with pytest.raises(EnvError, match=r"observation holds 3.* at step 6"), pytest.warns(UserWarning, match="failed"):
        config = {"n_envs": 2, "n_steps": 2, "hidden_sizes": [2]}
        members = sweep("a2c", GivingInJax(spaces.Discrete(3), obs=3), config, seeds=[0, 1], total_timesteps=40)
        raise members[0].error


@pytest.mark.optimized
def test_a_long_episodes_return_is_summed_exactly_enough():
    class Steady(OneState):
        max_episode_steps = 200_000

        def step(self, key, state, action):
            return (), jnp.ones(1), 0.1, False, False

    found = Trainer(Recorder(n_envs=1, n_steps=1000), Steady("discrete")).train(200_000)["mean_reward"]
    assert found == pytest.approx(20_000, rel=1e-6)  # A plain float32 sum gives 19,959.


def test_an_error_in_an_evaluation_says_when():
    with pytest.raises(EnvError, match=r"observation holds 3.* step 3 of an episode played outside training"):
        Trainer("ppo", Giving, TINY_PPO).evaluate(1, env=Giving(obs=3))
