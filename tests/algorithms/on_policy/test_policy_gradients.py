import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import Trainer
from canter.algorithms import A2C, VPG
from canter.envs import JaxEnv
from tests.algorithms.batches import constant, started, steps_of, updated

REWARDS = np.array([[0.0, 0.5], [1.0, -1.0], [3.0, 2.0]])


class Fork(JaxEnv):
    """From state 0, action a leads to state 1 + a, where one more action ends it."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        return 1 + action, 1 + action, jnp.asarray(REWARDS)[state, action], state > 0, False


def test_vpgs_mean_gradient_equals_the_enumerated_one():
    config = {"n_envs": 100_000, "n_steps": 2, "gamma": 1, "gae_lambda": 1, "normalize_advantage": False}
    config |= {"hidden_sizes": [], "optimizer": "sgd", "learning_rate": 1, "n_epochs": 1, "batch_size": 200_000}
    trainer = Trainer("vpg", Fork(), config | {"normalize_reward": False})
    before = trainer.state.policy.network.mlp.layers[0]
    trainer.train(1)

    def expected_return(logits):
        chances = jax.nn.softmax(logits)
        return chances[0] @ (REWARDS[0] + (chances[1:] * REWARDS[1:]).sum(axis=1))

    expected = jax.grad(expected_return)(before.weight.T + before.bias)
    step = trainer.state.policy.network.mlp.layers[0].weight - before.weight
    np.testing.assert_allclose(2 * step.T, expected, atol=0.01)  # The loss is a mean over an episode's two steps.
    assert trainer.train(1)["step"] == 400_000


def test_a2c_takes_one_step_on_the_n_step_return():
    algorithm = A2C(gamma=0.5, hidden_sizes=(), optimizer="sgd", learning_rate=1, vf_coef=0.5, max_grad_norm=None)
    state = started(algorithm)
    state = eqx.tree_at(lambda s: s.networks.model.critic, state, replace_fn=lambda critic: constant(critic, [16]))
    steps = steps_of([[1], [2], [4]], extras=jnp.zeros((3, 1)))
    critic = updated(algorithm, state, steps)[0].networks.model.critic
    assert critic(jnp.zeros(1)) == pytest.approx(np.mean([5, 8, 12]))


@pytest.mark.parametrize("cls", [VPG, A2C])
def test_with_no_advantage_the_entropy_bonus_evens_the_policy(cls):
    algorithm = cls(hidden_sizes=(), optimizer="sgd", learning_rate=1, ent_coef=0.5, max_grad_norm=None)
    state = constant(started(algorithm), {2: [np.log(3), 0], 1: [0]})
    logits = updated(algorithm, state, steps_of([[0]], extras=jnp.zeros((1, 1))))[0].policy.network(jnp.zeros(1))
    slope = 0.75 * 0.25 * np.log(3)
    np.testing.assert_allclose(logits, [np.log(3) - 0.5 * slope, 0.5 * slope], rtol=1e-5)
