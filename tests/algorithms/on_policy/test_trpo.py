import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree

from canter.algorithms import TRPO, Samples
from canter.steps import Spec
from tests.algorithms.batches import started
from tests.probe_envs import NUMBER

MIXED = Spec(NUMBER, spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))
ALGORITHM = TRPO(hidden_sizes=[3], normalize_advantage=False, cg_max_steps=60, cg_damping=0.01, n_envs=1)
improve = jax.jit(TRPO.improve)


@pytest.fixture(scope="module")
def problem():
    rng, actor = np.random.default_rng(0), started(ALGORITHM, MIXED).policy
    actor = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), jnp.float32), actor)
    obs, advantages = jnp.asarray(rng.normal(size=(64, 1)), jnp.float32), jnp.asarray(rng.normal(size=64), jnp.float32)
    return actor, Samples(obs, actor(obs).sample(jax.random.key(0)), None, None, advantages, None)


def dense_fisher(actor, obs):
    """From its closed form in the logits, the means and the log standard deviations."""
    flat, unravel = ravel_pytree(actor)

    def parameters(flat):
        model = unravel(flat)
        return jnp.concatenate([model.network(obs), jnp.tile(model.log_std, (len(obs), 1))], axis=1)

    fisher = np.zeros((len(flat), len(flat)))
    for row, jacobian in zip(
        np.float64(parameters(flat)), np.float64(jax.jit(jax.jacrev(parameters))(flat)), strict=True
    ):
        chances = np.exp(row[:3]) / np.exp(row[:3]).sum()
        metric = np.diag([*chances, *np.exp(-2 * row[5:]), 2, 2])
        metric[:3, :3] -= np.outer(chances, chances)
        fisher += jacobian.T @ metric @ jacobian / len(obs)
    return fisher


def test_the_step_is_that_of_a_dense_fisher_solve(problem):
    actor, samples = problem
    flat, unravel = ravel_pytree(actor)
    damped = dense_fisher(actor, samples.obs) + 0.01 * np.eye(len(flat))
    objective = lambda flat: (unravel(flat)(samples.obs).log_prob(samples.action) * samples.advantage).mean()  # noqa: E731
    direction = np.linalg.solve(damped, np.float64(jax.jit(jax.grad(objective))(flat)))
    full_step = direction * np.sqrt(2 * 0.01 / (direction @ damped @ direction))
    moved, metrics = improve(ALGORITHM, actor, samples)
    shrunk = 0.8 ** (metrics["line_search_steps"] - 1)
    np.testing.assert_allclose(ravel_pytree(moved)[0] - flat, shrunk * full_step, atol=1e-3 * abs(full_step).max())


@pytest.mark.parametrize("scale", [1e-6, 1, 1000])
@pytest.mark.parametrize("target_kl", [0.01, 3.0])
def test_kl_stays_in_budget_whatever_the_advantages_scale(problem, scale, target_kl):
    actor, samples = problem
    algorithm = dataclasses.replace(ALGORITHM, target_kl=target_kl)
    moved, metrics = improve(algorithm, actor, samples._replace(advantage=scale * samples.advantage))
    kl = actor(samples.obs).kl(moved(samples.obs)).mean()
    assert 0.3 * target_kl < kl <= target_kl
    assert metrics["kl"] == pytest.approx(float(kl), rel=1e-3)


@pytest.mark.parametrize(("scale", "changes"), [(0, {}), (1, {"target_kl": 3.0, "line_search_shrinking_factor": 1.0})])
def test_a_step_that_is_never_accepted_is_rolled_back(problem, scale, changes):
    actor, samples = problem
    algorithm = dataclasses.replace(ALGORITHM, **changes)
    moved, metrics = improve(algorithm, actor, samples._replace(advantage=scale * samples.advantage))
    np.testing.assert_array_equal(ravel_pytree(moved)[0], ravel_pytree(actor)[0])
    assert (metrics["line_search_steps"], metrics["kl"]) == (10, 0)
