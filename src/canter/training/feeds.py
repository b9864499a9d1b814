"""From freshly collected steps to updates: straight away, or through replay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Batch, Feedback, Replay
from canter.algorithms.base import Metrics
from canter.arrays import Array
from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.primitives.buffers.jax_replay import JaxReplay, ReplayState
from canter.steps import Steps
from canter.training.scaling import Scaling

MAX_METRICS = 32


class Learning(NamedTuple):
    """What updates change."""

    agent: Any
    scaling: Scaling
    replay: ReplayState | None
    key: jax.Array


class Drawn(NamedTuple):
    """Batches from host replay, `[update, ...]`, of which the first `count` are real. `weights` are for a beta of 1."""

    windows: Steps
    weights: Array | None
    count: Array
    new_steps: Array


class MetricSlots:
    """Metrics travel as one vector of a fixed size, so that a loop can carry them before the update has been traced."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def pack(self, metrics: Metrics) -> jax.Array:
        if len(metrics) > MAX_METRICS or any(jnp.ndim(value) for value in metrics.values()):
            shapes = {name: jnp.shape(value) for name, value in metrics.items()}
            raise InvalidHyperparameter(f"update must return at most {MAX_METRICS} scalar metrics, got {shapes}.")
        self.names = list(metrics)
        values = [jnp.asarray(value, jnp.float32)[None] for value in metrics.values()]
        return jnp.concatenate([*values, jnp.zeros(MAX_METRICS - len(values), jnp.float32)])


def learn_from_rollout(
    algorithm: Algorithm, learning: Learning, steps: Steps, progress: jax.Array, slots: MetricSlots
) -> tuple[Learning, jax.Array]:
    key, update_key = jax.random.split(learning.key)
    steps = _clipped(algorithm, steps)
    scaling = learning.scaling.with_rewards(steps, algorithm.gamma)  # type: ignore[arg-type]
    batch = Batch(scaling.scale(steps), None, jnp.int32(steps.reward.size), progress)
    agent, _, metrics = algorithm.update(learning.agent, batch, update_key)
    # Observation statistics move only now, so that the update saw the very inputs that the policy acted on.
    return Learning(agent, scaling.with_obs(steps), None, key), slots.pack(metrics)


def steps_before_updates(algorithm: Algorithm) -> int:
    """How many of each env replay must hold. After a resume without it, it is filled this far again."""
    data = algorithm.data()
    assert isinstance(data, Replay)
    least = algorithm.n_envs * max(data.n_steps, data.window)
    if data.capacity < least:
        raise InvalidHyperparameter(
            f"buffer_size is {data.capacity:,}, but must hold at least {least:,} steps: n_envs times the larger of "
            "train_freq and n_steps."
        )
    return max(data.window, min(data.learning_starts, data.capacity) // algorithm.n_envs)


def replay_for(algorithm: Algorithm) -> JaxReplay:
    data = algorithm.data()
    assert isinstance(data, Replay)
    options = {"prioritized": data.prioritized, "alpha": data.alpha, "eps": data.eps}
    return JaxReplay(data.capacity, n_envs=algorithm.n_envs, window=data.window, **options)


def with_statistics(algorithm: Algorithm, scaling: Scaling, steps: Steps) -> Scaling:
    """`scaling` once `steps` have gone into replay."""
    return scaling.with_rewards(_clipped(algorithm, steps), algorithm.gamma).with_obs(steps)  # type: ignore[arg-type]


def learn_from_replay(
    algorithm: Algorithm, learning: Learning, steps: Steps, progress: jax.Array, slots: MetricSlots, started: jax.Array
) -> tuple[Learning, jax.Array, jax.Array]:
    """Also returns whether any update ran."""
    data, replay = algorithm.data(), replay_for(algorithm)
    assert isinstance(data, Replay) and learning.replay is not None
    scaling = with_statistics(algorithm, learning.scaling, steps)
    stored = replay.add(learning.replay, steps)
    ready = started & (stored.length >= steps_before_updates(algorithm))

    def update(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        agent, priorities, key, total = carry
        key, sample_key, update_key = jax.random.split(key, 3)
        current = stored._replace(**priorities)
        sample = replay.sample(current, sample_key, data.batch_size, beta=data.beta)
        weights = sample.weights if data.prioritized else None
        new_steps = jnp.where(index == 0, steps.reward.size, 0).astype(jnp.int32)
        batch = Batch(_replayed(algorithm, scaling, sample.steps), weights, new_steps, progress)
        agent, feedback, metrics = algorithm.update(agent, batch, update_key)
        if data.prioritized:
            priorities = _priorities(replay.update_priorities(current, sample.indices, _td_errors(feedback, data)))
        return agent, priorities, key, total + slots.pack(metrics)

    start = (learning.agent, _priorities(stored), learning.key, jnp.zeros(MAX_METRICS, jnp.float32))
    agent, priorities, key, total = jax.lax.fori_loop(0, jnp.where(ready, data.gradient_steps, 0), update, start)
    return Learning(agent, scaling, stored._replace(**priorities), key), total / data.gradient_steps, ready


def learn_from_drawn(
    algorithm: Algorithm, learning: Learning, drawn: Drawn, progress: jax.Array, slots: MetricSlots
) -> tuple[Learning, jax.Array, jax.Array | None]:
    """Also returns its share of the iteration's mean metrics, and if prioritized the batches' new masses."""
    data = algorithm.data()
    assert isinstance(data, Replay)

    def update(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        agent, masses, key, total = carry
        key, update_key = jax.random.split(key)
        windows, weights = jax.tree.map(lambda x: x[index], (drawn.windows, drawn.weights))
        weights = weights**data.beta if data.prioritized else None
        new_steps = jnp.where(index == 0, drawn.new_steps, 0)
        batch = Batch(_replayed(algorithm, learning.scaling, windows), weights, new_steps, progress)
        agent, feedback, metrics = algorithm.update(agent, batch, update_key)
        if data.prioritized:
            masses = masses.at[index].set((jnp.abs(_td_errors(feedback, data)) + data.eps) ** data.alpha)
        return agent, masses, key, total + slots.pack(metrics)

    start = (learning.agent, drawn.weights, learning.key, jnp.zeros(MAX_METRICS, jnp.float32))
    agent, masses, key, total = jax.lax.fori_loop(0, drawn.count, update, start)
    return learning._replace(agent=agent, key=key), total / data.gradient_steps, masses


def flag_resets(windows: Steps) -> Steps:
    """Where an env was reset in mid-episode, as on a resume, the step before the reset counts as truncated."""
    if len(windows.first) == 1:
        return windows
    cut = jnp.concatenate([windows.first[1:], jnp.zeros_like(windows.first[:1])])
    return windows._replace(truncated=windows.truncated | (cut & ~windows.terminated))


def _clipped(algorithm: Algorithm, steps: Steps) -> Steps:
    return steps._replace(reward=jnp.clip(steps.reward, -1, 1)) if algorithm.clip_reward else steps


def _replayed(algorithm: Algorithm, scaling: Scaling, windows: Steps) -> Steps:
    return scaling.scale(_clipped(algorithm, flag_resets(windows)))


def _td_errors(feedback: Feedback, data: Replay) -> jax.Array:
    if feedback.td_errors is None or feedback.td_errors.shape != (data.batch_size,):
        raise DimensionMismatch(
            f"Prioritized replay needs Feedback with td_errors of shape ({data.batch_size},), got {feedback.td_errors}."
        )
    return feedback.td_errors.astype(jnp.float32)


def _priorities(state: ReplayState) -> dict[str, Any]:
    return {"tree": state.tree, "max_priority": state.max_priority}
