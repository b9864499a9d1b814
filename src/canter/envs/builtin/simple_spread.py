"""The JAX port of MPE's `simple_spread_v4`: three agents are to cover three landmarks without colliding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.jax_env import JaxEnv
from canter.spaces import MASK
from canter.stored import stored_as
from canter.team import ACTIVE, AGENTS, ALIVE, REWARDS, STATE, Team

SPREAD_ID = "mpe2/simple_spread_v4"
_N, _SIZE = 3, 18
_OTHERS = np.array([[other for other in range(_N) if other != agent] for agent in range(_N)])
DIRECTIONS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]], np.float32)
DT, DAMPING = 0.1, 0.25
_PUSHES, _DIAMETER = 5 * DIRECTIONS, 0.3
_STIFFNESS, _MARGIN = 100.0, 1e-3


@stored_as("positions", "velocities", "landmarks")
class World(NamedTuple):
    """The state of an MPE world. Each array is `[n, 2]`."""

    positions: jax.Array
    velocities: jax.Array
    landmarks: jax.Array


class SimpleSpread(JaxEnv):
    team = Team(
        tuple(f"agent_{index}" for index in range(_N)),
        (spaces.Box(-np.inf, np.inf, (_SIZE,)),) * _N,
        (spaces.Discrete(len(_PUSHES)),) * _N,
        spaces.Box(-np.inf, np.inf, (_N * _SIZE,)),
    )
    observation_space, action_space = team.observation_space, team.action_space
    max_episode_steps, key_impl = 25, "philox4x32"

    def reset(self, key: jax.Array) -> tuple[World, dict[str, Any]]:
        positions, landmarks = jax.random.uniform(key, (2, _N, 2), jnp.float32, -1, 1)
        world = World(positions, jnp.zeros_like(positions), landmarks)
        return world, _observe(world, jnp.zeros(_N, jnp.float32))

    def step(self, key: jax.Array, state: World, action: tuple[jax.Array, ...]) -> tuple[Any, ...]:
        contact = contact_forces(state.positions, state.positions[_OTHERS], _DIAMETER)
        forces = jnp.asarray(_PUSHES)[jnp.stack(action)] + contact
        positions = state.positions + DT * state.velocities
        world = World(positions, (1 - DAMPING) * state.velocities + DT * forces, state.landmarks)

        collisions = (jnp.linalg.norm(seen_from(positions, positions[_OTHERS]), axis=-1) < _DIAMETER).sum(axis=1)
        uncovered = jnp.linalg.norm(seen_from(positions, state.landmarks[None]), axis=-1).min(axis=0).sum()
        rewards = -(uncovered + collisions) / 2
        return world, _observe(world, rewards), rewards.mean(), False, False


def seen_from(positions: jax.Array, places: jax.Array) -> jax.Array:
    return places - positions[:, None]


def contact_forces(positions: jax.Array, places: jax.Array, reach: Any) -> jax.Array:
    """The force on each agent from the bodies at `places`, `[agent, body, 2]`, which it touches within `reach`."""
    away = -seen_from(positions, places)
    distances = jnp.linalg.norm(away, axis=-1, keepdims=True)
    overlaps = _MARGIN * jax.nn.softplus((reach - distances) / _MARGIN)
    return (_STIFFNESS * overlaps * away / jnp.maximum(distances, 1e-12)).sum(axis=1)


def _observe(world: World, rewards: jax.Array) -> dict[str, Any]:
    positions = world.positions
    relative = [seen_from(positions, x).reshape(_N, -1) for x in (world.landmarks[None], positions[_OTHERS])]
    # The last entries are what the others say, and they are silent.
    rows = jnp.concatenate([world.velocities, positions, *relative, jnp.zeros((_N, 4), jnp.float32)], axis=1)
    everyone, anything = np.ones(_N, np.int8), np.ones(_N * len(_PUSHES), np.int8)
    return {AGENTS: rows, STATE: rows.ravel(), REWARDS: rewards, ACTIVE: everyone, ALIVE: everyone, MASK: anything}
