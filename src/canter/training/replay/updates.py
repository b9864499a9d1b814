"""The one loop of updates: draw a raw batch, prepare it, learn from it, and write back to the store."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Batch, Feedback, Hindsight
from canter.algorithms.base import VALUE_METRICS, Metrics
from canter.arrays import targets_cpu
from canter.errors import DimensionMismatch
from canter.networks.batch_axis import split_along, unsplit
from canter.steps import Steps
from canter.training.normalization import Scaling
from canter.training.replay.dataset import DatasetArrays
from canter.training.replay.hindsight import Relabeller
from canter.training.replay.store import Round, Store
from canter.training.state import MAX_METRICS, Learning, MetricSlots, chosen


def run_updates(
    algorithm: Algorithm,
    store: Store,
    learning: Learning,
    drawing: Round,
    progress: jax.Array,
    slots: MetricSlots,
    dataset: DatasetArrays | None,
    relabeller: Relabeller | None,
) -> tuple[Learning, Round, jax.Array]:
    """Run one round of updates.

    The last result is the sum of the updates' metrics. `dataset` gives the leading columns of each batch.
    """
    data: Any = algorithm.data()
    n_recorded, size = batch_shares(data, dataset)

    def update(index: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        agent, changes, key, total, (scaling, endings) = carry
        current = drawing._replace(changes=changes)
        sample = store.sample(algorithm, current, index, key, size)
        key, steps, weights, hindsight = sample.update_key, sample.steps, sample.weights, sample.hindsight
        future = sample.future
        new_steps = jnp.where(index == 0, drawing.new_steps, 0).astype(jnp.int32)
        if dataset and n_recorded:
            key, draw_key = jax.random.split(key)
            recorded, hindsight = dataset.draw(draw_key, n_recorded, data)
            parts = (recorded, dataset.future(draw_key, n_recorded, data)), (steps, future)
            steps, future = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *parts)
            weights = None if weights is None else jnp.pad(weights, (n_recorded, 0), constant_values=1)
        if sample.outcome:
            hindsight = _with_values(hindsight, sample.outcome.values(algorithm.gamma, algorithm.clip_reward))
        if future:
            assert relabeller
            key, goal_key = jax.random.split(key)
            relabelled = relabeller(steps, future, endings, goal_key)
            steps, endings, hindsight = relabelled.steps, relabelled.endings, relabelled.known(hindsight)
            scaling = relabelled.covered_by(scaling, algorithm.clip_reward)
        batch = prepared(algorithm, scaling or learning.scaling, steps, hindsight, progress, key)
        # Networks merge a rollout's two axes, which only a split of the first survives. Windows are read step by step.
        steps = split_along(batch.steps, 0 if data.on_policy else 1)
        batch = batch._replace(steps=steps, weights=weights, new_steps=new_steps, is_online=store.is_online)
        agent, feedback, metrics = algorithm.update(agent, batch, key)
        metrics = in_env_units(metrics, batch) | (relabelled.metrics if future else {})
        if sample.weights is not None:
            td_errors = _td_errors(unsplit(feedback), data.batch_size)[n_recorded:]
            changes = store.write_back(algorithm, current, sample, td_errors)
        if getattr(data, "rewrites_extras", False):
            extras = relabelled.real_extras(unsplit(feedback.extras)) if future else unsplit(feedback.extras)
            changes = store.rewrite(algorithm, drawing._replace(changes=changes), sample, extras)
        return agent, changes, sample.key, total + slots.pack(metrics), (scaling, endings)

    moving = learning.scaling if relabeller else None, learning.endings  # Only hindsight replay changes these.
    start = learning.agent, drawing.changes, learning.key, jnp.zeros(MAX_METRICS, jnp.float32), moving
    agent, changes, key, total, (scaling, endings) = _repeated(algorithm, store, drawing, update, start)
    learning = learning._replace(agent=agent, key=key, scaling=scaling or learning.scaling, endings=endings)
    return learning, drawing._replace(changes=changes), total


def _with_values(recorded: Hindsight | None, replayed: jax.Array) -> Hindsight:
    if recorded is None:
        return Hindsight(*[None] * len(Hindsight._fields))._replace(values=replayed[None])  # type: ignore[arg-type]
    return recorded._replace(values=jnp.concatenate([recorded.values[:1], replayed[None]], axis=1))


def _repeated(algorithm: Algorithm, store: Store, drawing: Round, update: Callable[..., Any], start: Any) -> Any:
    """On a GPU, the host waits for the device before each turn of a loop whose length is not a constant."""

    def in_turn(count: Any, carry: Any) -> Any:
        return update(0, carry) if type(count) is int and count == 1 else jax.lax.fori_loop(0, count, update, carry)

    if drawing.is_ready is True or targets_cpu():
        return in_turn(drawing.count, start)
    count = algorithm.data().gradient_steps  # type: ignore[union-attr]
    if store.can_undo(algorithm):
        return chosen(drawing.is_ready, in_turn(count, start), start)
    return jax.lax.fori_loop(0, jnp.where(drawing.is_ready, 1, 0), lambda _, carry: in_turn(count, carry), start)


def batch_shares(data: Any, dataset: DatasetArrays | None) -> tuple[int, int]:
    """How many of a batch's windows come from a dataset that joins the store, and how many from the store."""
    size = getattr(data, "batch_size", 0)
    n_recorded = 0 if dataset is None else size * data.dataset_percent // 100
    return n_recorded, size - n_recorded


def prepared(
    algorithm: Algorithm, scaling: Scaling, steps: Steps, hindsight: Hindsight | None, progress: Any, key: jax.Array
) -> Batch:
    """Raw steps as an update takes them: relabelled, clipped, then normalized. `key` is the update's."""
    if hindsight:
        hindsight = hindsight._replace(values=scaling.scale_values(hindsight.values))
    if type(algorithm).relabel is not Algorithm.relabel:  # Even an unused key takes long to trace.
        steps = algorithm.relabel(steps, jax.random.fold_in(key, 2**31 - 1))
    steps = scaling.scale(scaling.centred(clipped(algorithm, steps), algorithm.gamma))
    return Batch(steps, None, jnp.int32(1), progress, hindsight, scaling.reward_scale, scaling.value_offset)


def in_env_units(metrics: Metrics, batch: Batch) -> Metrics:
    scale, offset = batch.reward_scale, batch.value_offset
    return {name: value * scale + offset if name in VALUE_METRICS else value for name, value in metrics.items()}


def clipped(algorithm: Algorithm, steps: Steps) -> Steps:
    return steps._replace(reward=jnp.clip(steps.reward, -1, 1)) if algorithm.clip_reward else steps


def _td_errors(feedback: Feedback, batch_size: int) -> jax.Array:
    if feedback.td_errors is None or feedback.td_errors.shape != (batch_size,):
        raise DimensionMismatch(
            f"Prioritized replay needs Feedback with td_errors of shape ({batch_size},), got {feedback.td_errors}."
        )
    return feedback.td_errors.astype(jnp.float32)
