import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import DimensionMismatch, Env, EnvError, InvalidHyperparameter, LinearQuadraticEnv, VecEnv


class InPlace:
    """Adds its action to one array, which it also hands out, and ends at 7."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(8)

    def __init__(self):
        self.x, self.seeds = np.zeros(1, np.float32), []

    def reset(self, *, seed=None):
        self.x[:] = 0
        self.seeds.append(seed)
        return self.observe(), {}

    def step(self, action):
        self.x += action
        return self.observe(), action, self.x[0] >= 7, False, {"action": action}

    def observe(self):
        return self.x


class Nested(InPlace):
    observation_space = spaces.Dict(x=InPlace.observation_space, pair=spaces.Tuple([spaces.Discrete(99)]))

    def observe(self):
        return {"x": self.x, "pair": (int(self.x[0]),)}


@pytest.mark.parametrize("cls", [InPlace, Nested])
def test_the_final_observation_survives_an_env_that_edits_in_place(cls):
    x = (lambda obs: obs["x"].tolist()) if cls is Nested else np.ndarray.tolist
    envs = VecEnv([cls(), cls()])
    first, step = envs.reset_all(5), envs.step([7, 1])
    envs.step([2, 2])
    assert (x(first), x(step.final_obs), x(step.obs)) == ([[0], [0]], [[7], [1]], [[0], [1]])
    assert (step.rewards.tolist(), step.infos) == ([7, 1], [{"action": 7}, {"action": 1}])
    assert step.terminated.tolist() == step.dones.tolist() == [True, False] and not step.truncated.any()
    assert [env.seeds for env in envs.envs] == [[5, None], [6]]
    assert isinstance(envs.envs[0], Env) and envs.n_envs == 2


@pytest.mark.parametrize(
    "form", [np.asarray, np.ravel, np.ndarray.tolist, lambda x: torch.tensor(x, requires_grad=True)]
)
def test_actions_may_be_batched_flat_or_tensors(form):
    envs = VecEnv([LinearQuadraticEnv(3, 1) for _ in range(4)])
    start, actions = envs.reset_all(), np.arange(12.0).reshape(4, 3)
    step = envs.step(form(actions))
    np.testing.assert_allclose(step.final_obs, 0.9 * start + 0.1 * actions, atol=1e-6)
    np.testing.assert_array_equal(step.obs, np.float32([[0.5, -0.5, 0.5]] * 4), strict=True)
    assert step.truncated.all() and step.dones.all() and not step.terminated.any()


def test_bad_envs_and_actions_are_refused_before_any_env_moves():
    for unlike in ([], [LinearQuadraticEnv(2, 5), LinearQuadraticEnv(3, 5)]):
        with pytest.raises(DimensionMismatch):
            VecEnv(unlike)
    with pytest.raises(InvalidHyperparameter, match="twice"):
        VecEnv([InPlace()] * 2)
    envs = VecEnv([InPlace(), InPlace()])
    envs.reset_all()
    for actions, error in (([1], DimensionMismatch), ([1, 1, 1], DimensionMismatch), ([1, 0.5], InvalidHyperparameter)):
        with pytest.raises(error, match="actions"):
            envs.step(actions)
    assert envs.envs[0].x == 0


@pytest.mark.parametrize("method", ["reset", "step"])
def test_an_envs_exception_comes_back_with_its_index(method):
    envs = VecEnv([InPlace(), InPlace()])
    setattr(envs.envs[1], method, lambda *_, **__: 1 / 0)
    with pytest.raises(EnvError, match=f"Env 1 failed in {method}: ZeroDivisionError") as caught:
        envs.reset_all()
        envs.step([0, 0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    envs = VecEnv([InPlace()])
    envs.envs[0].observe = lambda: 0.0
    with pytest.raises(EnvError, match=r"observation has shape \(\)"):
        envs.reset_all()


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("bad", [0.5, np.nan, np.inf])
def test_fractions_are_refused_for_an_integer_box(is_nested, bad):
    env, box = InPlace(), spaces.Box(0, 99, (1,), np.uint8)
    env.observation_space = spaces.Tuple([box]) if is_nested else box
    env.observe = lambda: (env.x,) if is_nested else env.x
    envs = VecEnv([env])
    assert np.ravel(envs.step([2]).obs).tolist() == [2]
    env.x[:] = bad
    with pytest.raises(EnvError, match="whole numbers"):
        envs.step([0])


def test_infos_are_copied_and_those_of_resets_are_kept():
    class OneInfo(InPlace):
        def __init__(self):
            super().__init__()
            self.info = {}

        def reset(self, *, seed=None):
            self.info.update(x=0, resets=len(self.seeds) + 1)
            return super().reset(seed=seed)[0], self.info

        def step(self, action):
            self.info["x"] += action
            return *super().step(action)[:4], self.info

    envs = VecEnv([OneInfo(), OneInfo()])
    envs.reset_all()
    step = envs.step([1, 7])
    envs.step([1, 1])
    assert step.infos == [{"x": 1, "resets": 1}, {"x": 7, "resets": 1}]
    assert envs.reset_infos == [{"x": 0, "resets": 1}, {"x": 0, "resets": 2}]


@pytest.mark.parametrize("xp", [torch, jnp])
def test_bfloat16_actions_are_taken_and_checked(xp):
    envs = VecEnv([InPlace()])
    assert envs.step(xp.asarray([2], dtype=xp.bfloat16)).rewards == [2]
    with pytest.raises(InvalidHyperparameter, match="whole numbers"):
        envs.step(xp.asarray([0.5], dtype=xp.bfloat16))


@pytest.mark.parametrize(
    ("actions", "error"),
    [([[0, 0], [0]], DimensionMismatch), ([[0, None], [0, 0]], InvalidHyperparameter), (None, InvalidHyperparameter)],
)
def test_ragged_or_missing_actions_are_refused(actions, error):
    with pytest.raises(error, match="actions must"):
        VecEnv([LinearQuadraticEnv(2, 5), LinearQuadraticEnv(2, 5)]).step(actions)
