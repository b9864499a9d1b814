import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree

from canter import Trainer
from canter.algorithms import DDPG, TD3
from canter.envs import JaxEnv
from canter.networks import TwinCritic
from canter.steps import Seen
from tests.algorithms.batches import CONTINUOUS, constant, started, steps_of, updated
from tests.support import FADING


class MovingTarget(JaxEnv):
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 4, (1,))

    def reset(self, key):
        state = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return state, state

    def step(self, key, state, action):
        return state, state, -((action - 2 - state) ** 2), True, False


def test_ddpg_reaches_a_target_that_moves_with_the_state():
    config = {"hidden_sizes": [32, 32], "batch_size": 32, "learning_rate": FADING, "noise_type": "ornstein-uhlenbeck"}
    trainer = Trainer(
        "ddpg", MovingTarget(), config | {"noise_std": 0.3, "learning_starts": 100, "held_noise_share": None}
    )
    trainer.train(4000)
    states = np.linspace(-0.9, 0.9, 7)[:, None]
    np.testing.assert_allclose(trainer.predict(states), 2 + states, atol=0.1)


@pytest.mark.parametrize(
    ("noise_type", "spread"), [("normal", 0.1), ("ornstein-uhlenbeck", 0.1 * np.sqrt(1 + 0.85**2))]
)
def test_noise_has_its_spread_and_starts_afresh_with_each_episode(noise_type, spread):
    algorithm = DDPG(hidden_sizes=(), noise_type=noise_type)
    actor, carry = constant(started(algorithm, CONTINUOUS).policy, [0]), algorithm.initial_carry(CONTINUOUS, 20_000)
    spreads = []
    for step, first in enumerate([True, False, True]):
        seen = Seen(jnp.zeros((20_000, 1)), jnp.full(20_000, first), jnp.zeros(20_000))
        action, carry, _ = algorithm.act(actor, carry, seen, jax.random.key(step), False)
        spreads.append(action.std())
    np.testing.assert_allclose(spreads, [0.1, spread, 0.1], rtol=0.03)


def test_ddpg_bootstraps_from_targets_that_follow_slowly():
    algorithm = DDPG(hidden_sizes=(), gamma=0.5, tau=0.25, learning_rate=0)
    state = constant(started(algorithm, CONTINUOUS), [0])
    state = state._replace(targets=constant(state.targets, [8]))
    state, feedback, _ = updated(algorithm, state, steps_of([[1]], action=jnp.zeros((1, 1, 1))))
    assert feedback.td_errors.item() == 1 + 0.5 * 8
    assert [target.network.mlp.layers[0].bias.item() for target in state.targets] == [6, 6]


@pytest.mark.parametrize("values", [(1, 3), (3, 1)])
def test_td3_builds_its_target_on_the_lesser_critic(values):
    algorithm = TD3(hidden_sizes=(), gamma=0.5)
    state = constant(started(algorithm, CONTINUOUS), [0])
    critics = TwinCritic(*(constant(state.targets[1].first, [value]) for value in values))
    steps = steps_of([[2]], action=jnp.zeros((1, 1, 1)))
    assert updated(algorithm, state._replace(targets=(state.targets[0], critics)), steps)[1].td_errors.item() == 2.5


def test_td3_smooths_its_target_action_with_clipped_noise():
    algorithm = TD3(hidden_sizes=(), gamma=1, target_policy_noise=0.2, target_noise_clip=0.3)
    state = constant(started(algorithm, CONTINUOUS), [0])
    the_action = jax.tree.map(lambda x: x.at[:, 1].set(1) if x.ndim == 2 else x, state.targets[1])
    steps = steps_of(np.ones((1, 20_000)), action=jnp.zeros((1, 20_000, 1)))
    noise = updated(algorithm, state._replace(targets=(state.targets[0], the_action)), steps)[1].td_errors - 1
    assert (noise.min(), noise.max()) == pytest.approx((-0.3, 0.3), abs=1e-6)
    assert (abs(noise) < 0.2).mean() == pytest.approx(0.6827, abs=0.01)


def test_td3_moves_its_actor_and_targets_only_once_in_a_delay():
    algorithm = TD3(hidden_sizes=[4], policy_delay=3)
    states = [started(algorithm, CONTINUOUS)]
    for _ in range(6):
        states.append(updated(algorithm, states[-1], steps_of([[1]], action=jnp.zeros((1, 1, 1))))[0])
    for part, expected in (("actor", [0, 0, 1] * 2), ("targets", [0, 0, 1] * 2), ("critic", [1] * 6)):
        flat = [ravel_pytree(getattr(state, part))[0] for state in states]
        assert np.diff(flat, axis=0).any(axis=1).tolist() == expected
