import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import logsumexp, softmax, xlogy

from canter import InvalidHyperparameter
from canter.algorithms import MPO
from canter.algorithms.off_policy.mpo import e_step
from canter.steps import Spec
from tests.algorithms.batches import CONTINUOUS, constant, started, steps_of, updated
from tests.probe_envs import NUMBER


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("epsilon", [0.01, 0.1, 1.5])
def test_the_weights_are_epsilon_from_uniform_and_their_temperature_minimises_the_dual(scale, epsilon):
    rng = np.random.default_rng(0)
    q = scale * (rng.exponential(size=(20, 64)) * rng.lognormal(size=64) + 30 * rng.normal(size=64))
    found, temperature = map(np.float64, e_step(jnp.asarray(q, jnp.float32), epsilon))
    assert xlogy(found, 20 * found).sum(axis=0).mean() == pytest.approx(epsilon, rel=0.01)
    np.testing.assert_allclose(found, softmax(q / temperature, axis=0), atol=1e-3)
    duals = [t * (epsilon + logsumexp(q / t, axis=0, b=1 / 20).mean()) for t in temperature * np.array([0.97, 1, 1.03])]
    assert np.argmin(duals) == 1


def test_tied_values_give_uniform_weights():
    np.testing.assert_allclose(e_step(jnp.full((4, 3), 7.0), 0.1)[0], 0.25)


def test_each_entrys_mean_and_spread_keep_to_their_own_bound():
    """The critic prefers ever larger actions, and the older policy never catches up."""
    bounds = {"epsilon_mean": 0.02, "epsilon_std": 1e-4}
    algorithm = MPO(
        hidden_sizes=(),
        tau=1e-9,
        policy_period=10**6,
        n_action_samples=16,
        learning_rate=1e-3,
        epsilon=0.3,
        epsilon_penalty=None,
        **bounds,
    )
    state = started(algorithm, Spec(NUMBER, spaces.Box(-1, 1, (3,))))
    state = state._replace(
        target=jax.tree.map(jnp.ones_like, state.target),
        log_multipliers=jax.tree.map(jnp.zeros_like, state.log_multipliers),
    )
    steps, kls = steps_of(np.zeros((1, 32)), action=jnp.zeros((1, 32, 3)), extras=jnp.zeros((1, 32))), []
    for seed in range(1500):
        state, _, metrics = updated(algorithm, state, steps, seed=seed)
        kls.append([metrics["kl_mean"], metrics["kl_std"]])
    np.testing.assert_allclose(np.mean(kls[-700:], axis=0), list(bounds.values()), rtol=0.15)
    assert (state.policy(jnp.zeros(1)).mode() > 0.1).all()


def test_the_penalty_narrows_a_policy_that_leaves_its_bounds_where_values_are_tied():
    def spread_after(**config):
        algorithm = MPO(hidden_sizes=(), tau=1e-9, policy_period=1, epsilon_std=1e-2, learning_rate=1e-2, **config)
        state = started(algorithm, CONTINUOUS)
        state = state._replace(target=constant(state.target, [0]), critic=constant(state.critic, [0]))
        for seed in range(300):
            state, _, _ = updated(
                algorithm, state, steps_of(np.zeros((1, 64)), action=jnp.zeros((1, 64, 1))), seed=seed
            )
        return np.exp(state.policy.parameters(jnp.zeros(1))[1][0])

    assert spread_after(epsilon_penalty=0.01) < 0.5 < 0.6 < spread_after(epsilon_penalty=None)


@pytest.mark.parametrize(("ratio", "first_target"), [(0.25, 1 + 0.5 * (8 + 0.25 * (7 - 8))), (4, 1 + 0.5 * 7)])
def test_retrace_cuts_its_trace_by_the_stored_probability(ratio, first_target):
    algorithm = MPO(hidden_sizes=(), gamma=0.5, retrace=True, n_steps=2)
    state = started(algorithm, CONTINUOUS)
    state = state._replace(target=constant(state.target, [8]))
    steps = steps_of([[1], [3]], action=jnp.zeros((2, 1, 1)))
    steps = steps._replace(extras=state.policy(steps.obs).log_prob(steps.action) - np.log(ratio))
    np.testing.assert_allclose(algorithm.targets(state, steps, jax.random.key(0))[2][:, 0], [first_target, 7], 1e-6)


@pytest.mark.parametrize("key", [{"retrace": True}, {"n_action_samples": 1}])
def test_a_config_that_would_turn_a_part_off_is_refused(key):
    with pytest.raises(InvalidHyperparameter, match=f"{next(iter(key))} .* at least 2"):
        MPO(**key)
