"""JAX ports of Gymnasium's classic control envs. Each keeps the same state vector as its original."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.jax_env import JaxEnv


def _box(low: list[float], high: list[float]) -> spaces.Box:
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


def _symmetric(*high: float) -> spaces.Box:
    return _box([-x for x in high], list(high))


def _wrap(angle: jax.Array) -> jax.Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class _Port(JaxEnv):
    key_impl = "philox4x32"


class CartPole(_Port):
    """The port of `CartPole-v1`. The state is the cart's position and velocity, and the pole's angle and velocity."""

    MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
    observation_space = _symmetric(2 * MAX_POSITION, math.inf, 2 * MAX_ANGLE, math.inf)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)
        return state, state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        gravity, pole_mass, mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin) / mass
        spin_up = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        speed_up = push - pole_mass * half_length * spin_up * cos / mass
        state = state + dt * jnp.stack([speed, speed_up, spin, spin_up])
        fallen = (jnp.abs(state[0]) > self.MAX_POSITION) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        return state, state, 1.0, fallen, False


class CartPoleNoVelocity(CartPole):
    """CartPole that observes only the cart's position and the pole's angle."""

    POSITIONS = slice(None, None, 2)
    observation_space = _symmetric(2 * CartPole.MAX_POSITION, 2 * CartPole.MAX_ANGLE)

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, obs = super().reset(key)
        return state, obs[self.POSITIONS]

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        state, obs, *rest = super().step(key, state, action)
        return state, obs[self.POSITIONS], *rest


class Acrobot(_Port):
    """The port of `Acrobot-v1`. The state is the two joint angles, then their velocities.

    Both links have unit mass, length and inertia.
    """

    MAX_SPEEDS = (4 * math.pi, 9 * math.pi)
    observation_space = _symmetric(1, 1, 1, 1, *MAX_SPEEDS)
    action_space = spaces.Discrete(3)
    max_episode_steps = 500

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), jnp.float32, -0.1, 0.1)
        return state, self._observe(state)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        torque, dt = action.astype(jnp.float32) - 1, 0.2

        def runge_kutta(slope: jax.Array, ahead: jax.Array) -> tuple[jax.Array, jax.Array]:
            slope = self._slope(state + ahead * slope, torque)
            return slope, slope

        _, slopes = jax.lax.scan(runge_kutta, jnp.zeros_like(state), jnp.array([0, dt / 2, dt / 2, dt], jnp.float32))
        moved = state + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        limits = jnp.array(self.MAX_SPEEDS, jnp.float32)
        state = jnp.concatenate([_wrap(moved[:2]), jnp.clip(moved[2:], -limits, limits)])
        raised = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, self._observe(state), jnp.where(raised, 0.0, -1.0), raised, False

    @staticmethod
    def _slope(state: jax.Array, torque: jax.Array) -> jax.Array:
        upper, lower, upper_speed, lower_speed = state
        gravity, cos, sin = 9.8, jnp.cos(lower), jnp.sin(lower)
        inertia, coupling = 3.5 + cos, 1.25 + cos / 2
        lower_pull = gravity / 2 * jnp.sin(upper + lower)
        upper_pull = 1.5 * gravity * jnp.sin(upper) + lower_pull - sin * lower_speed * (lower_speed / 2 + upper_speed)
        drive = torque + coupling / inertia * upper_pull - upper_speed**2 * sin / 2 - lower_pull
        lower_spin_up = drive / (1.25 - coupling**2 / inertia)
        return jnp.stack([upper_speed, lower_speed, -(coupling * lower_spin_up + upper_pull) / inertia, lower_spin_up])

    @staticmethod
    def _observe(state: jax.Array) -> jax.Array:
        cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
        return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]])


class _Valley(_Port):
    """The dynamics of both mountain cars. The state is the position and the velocity."""

    LEFT, RIGHT, MAX_SPEED = -1.2, 0.6, 0.07
    observation_space = _box([LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED])

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.stack([jax.random.uniform(key, (), jnp.float32, -0.6, -0.4), jnp.zeros((), jnp.float32)])
        return state, state

    def _drive(self, state: jax.Array, thrust: jax.Array, goal: float) -> tuple[jax.Array, jax.Array]:
        speed = jnp.clip(state[1] + thrust - 0.0025 * jnp.cos(3 * state[0]), -self.MAX_SPEED, self.MAX_SPEED)
        position = jnp.clip(state[0] + speed, self.LEFT, self.RIGHT)
        speed = jnp.where((position <= self.LEFT) & (speed < 0), 0, speed)
        return jnp.stack([position, speed]), (position >= goal) & (speed >= 0)


class MountainCar(_Valley):
    """The port of `MountainCar-v0`."""

    action_space = spaces.Discrete(3)
    max_episode_steps = 200

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        state, arrived = self._drive(state, 0.001 * (action.astype(jnp.float32) - 1), goal=0.5)
        return state, state, -1.0, arrived, False


class MountainCarContinuous(_Valley):
    """The port of `MountainCarContinuous-v0`."""

    action_space = _symmetric(1)
    max_episode_steps = 999

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        state, arrived = self._drive(state, 0.0015 * jnp.clip(action[0], -1, 1), goal=0.45)
        return state, state, jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, arrived, False


class Pendulum(_Port):
    """The port of `Pendulum-v1`. The state is the angle from upright and the angular velocity."""

    MAX_SPEED, MAX_TORQUE = 8.0, 2.0
    observation_space = _symmetric(1, 1, MAX_SPEED)
    action_space = _symmetric(MAX_TORQUE)
    max_episode_steps = 200

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (2,), jnp.float32, -1, 1) * jnp.array([math.pi, 1], jnp.float32)
        return state, self._observe(state)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        (angle, speed), dt = state, 0.05
        torque = jnp.clip(action[0], -self.MAX_TORQUE, self.MAX_TORQUE)
        cost = _wrap(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = jnp.clip(speed + dt * (15 * jnp.sin(angle) + 3 * torque), -self.MAX_SPEED, self.MAX_SPEED)
        state = jnp.stack([angle + dt * speed, speed])
        return state, self._observe(state), -cost, False, False

    @staticmethod
    def _observe(state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
