"""From freshly collected steps to updates: straight away, or through replay, which a dataset may join."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Batch, Feedback, Hindsight, Replay, Rollouts
from canter.algorithms.base import Metrics
from canter.arrays import Array
from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.networks.batch_axis import split_along, unsplit
from canter.primitives.buffers.jax_replay import JaxReplay, ReplayState
from canter.steps import Steps
from canter.training.normalization import Scaling
from canter.training.replay.dataset import DatasetStore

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
    agent, _, metrics = _update(algorithm, learning.agent, batch, update_key)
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


def dataset_batch(
    algorithm: Algorithm, scaling: Scaling, steps: Steps, hindsight: Hindsight, progress: jax.Array
) -> Batch:
    """An update on a dataset counts as one step."""
    hindsight = hindsight._replace(values=scaling.scale_values(hindsight.values))
    return Batch(scaling.scale(_clipped(algorithm, steps)), None, jnp.int32(1), progress, hindsight)


def learn_from_dataset(
    algorithm: Algorithm, learning: Learning, store: DatasetStore, progress: jax.Array, slots: MetricSlots
) -> tuple[Learning, jax.Array]:
    data: Any = algorithm.data()
    key, draw_key, update_key = jax.random.split(learning.key, 3)
    batch = dataset_batch(algorithm, learning.scaling, *store.draw(draw_key, data.batch_size, data), progress)
    agent, _, metrics = _update(algorithm, learning.agent, batch, update_key)
    return learning._replace(agent=agent, key=key), slots.pack(metrics)


def replayed_windows(data: Replay, store: DatasetStore | None) -> int:
    """How many of a batch's windows come from replay. The rest are the dataset's."""
    return data.batch_size - (0 if store is None else data.batch_size * data.dataset_percent // 100)


def _update_on_replayed(
    algorithm: Algorithm, agent: Any, scaling: Scaling, batch: Batch, store: DatasetStore | None, key: jax.Array
) -> tuple[Any, jax.Array | None, Metrics]:
    """`batch` is raw. If replay is prioritized, the second result is the TD errors of that batch's own windows."""
    data: Any = algorithm.data()
    batch = batch._replace(steps=scaling.scale(_clipped(algorithm, flag_resets(batch.steps))))
    if n_recorded := data.batch_size - replayed_windows(data, store):
        assert store
        key, draw_key = jax.random.split(key)
        recorded = dataset_batch(algorithm, scaling, *store.draw(draw_key, n_recorded, data), batch.progress)
        steps = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), recorded.steps, batch.steps)
        weights = None if batch.weights is None else jnp.pad(batch.weights, (n_recorded, 0), constant_values=1)
        batch = batch._replace(steps=steps, weights=weights, hindsight=recorded.hindsight)
    agent, feedback, metrics = _update(algorithm, agent, batch, key)
    return agent, _td_errors(feedback, data)[n_recorded:] if data.prioritized else None, metrics


def learn_from_replay(
    algorithm: Algorithm,
    learning: Learning,
    steps: Steps,
    progress: jax.Array,
    slots: MetricSlots,
    started: jax.Array,
    store: DatasetStore | None,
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
        sample = replay.sample(current, sample_key, replayed_windows(data, store), beta=data.beta)
        weights = sample.weights if data.prioritized else None
        new_steps = jnp.where(index == 0, steps.reward.size, 0).astype(jnp.int32)
        batch = Batch(sample.steps, weights, new_steps, progress)
        agent, td_errors, metrics = _update_on_replayed(algorithm, agent, scaling, batch, store, update_key)
        if td_errors is not None:
            priorities = _priorities(replay.update_priorities(current, sample.indices, td_errors))
        return agent, priorities, key, total + slots.pack(metrics)

    start = (learning.agent, _priorities(stored), learning.key, jnp.zeros(MAX_METRICS, jnp.float32))
    agent, priorities, key, total = jax.lax.fori_loop(0, jnp.where(ready, data.gradient_steps, 0), update, start)
    return Learning(agent, scaling, stored._replace(**priorities), key), total / data.gradient_steps, ready


def learn_from_drawn(
    algorithm: Algorithm,
    learning: Learning,
    drawn: Drawn,
    progress: jax.Array,
    slots: MetricSlots,
    store: DatasetStore | None,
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
        batch = Batch(windows, weights, new_steps, progress)
        agent, td_errors, metrics = _update_on_replayed(algorithm, agent, learning.scaling, batch, store, update_key)
        if td_errors is not None:
            masses = masses.at[index].set((jnp.abs(td_errors) + data.eps) ** data.alpha)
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


def _update(algorithm: Algorithm, agent: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
    # Networks merge a rollout's two axes, which only a split of the first survives. Windows are read a step at a time.
    axis = 0 if isinstance(algorithm.data(), Rollouts) else 1
    agent, feedback, metrics = algorithm.update(agent, batch._replace(steps=split_along(batch.steps, axis)), key)
    return agent, unsplit(feedback), metrics


def _clipped(algorithm: Algorithm, steps: Steps) -> Steps:
    return steps._replace(reward=jnp.clip(steps.reward, -1, 1)) if algorithm.clip_reward else steps


def _td_errors(feedback: Feedback, data: Replay) -> jax.Array:
    if feedback.td_errors is None or feedback.td_errors.shape != (data.batch_size,):
        raise DimensionMismatch(
            f"Prioritized replay needs Feedback with td_errors of shape ({data.batch_size},), got {feedback.td_errors}."
        )
    return feedback.td_errors.astype(jnp.float32)


def _priorities(state: ReplayState) -> dict[str, Any]:
    return {"tree": state.tree, "max_priority": state.max_priority}
