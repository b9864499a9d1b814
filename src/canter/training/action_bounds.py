"""Moving an agent to other bounds of continuous actions, keeping its actions and values in the env's units."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from canter.algorithms import Trained
from canter.networks.heads import Actor, AnyActor, Critic, SquashedActor
from canter.steps import Spec, Tree
from canter.training.normalization import Scaling
from canter.training.offline_start import UNSEEN_SHARE
from canter.training.replay.dataset import DatasetArrays

_STEPS, _BATCH, _RATE = 2000, 128, 3e-3


def change_of_bounds(old: Spec, new: Spec) -> tuple[np.ndarray, np.ndarray]:
    """The gain and the shift from a real action as `old` scales it to the same action as `new` does."""
    ends: Tree = np.repeat(np.array([[-1], [1]], np.float32), old.action_size, axis=1)
    is_composite = old.action_kind == "composite"
    ends = old.decode_action((np.zeros((2, len(old.action_choices)), np.int32), ends) if is_composite else ends)
    before, after = (x.encode_action(ends)[1] if is_composite else x.encode_action(ends) for x in (old, new))
    was, now = before[1] - before[0], after[1] - after[0]
    gain = np.divide(now, was, out=np.ones_like(now), where=(was > 0) & (now > 0))
    return gain, after[0] - gain * before[0]


def are_alike(old: Spec, new: Spec) -> bool:
    """Whether no bound moves by more than uniform play would stop short of it."""
    gain, shift = change_of_bounds(old, new)
    return bool(np.all(np.abs(gain - 1) + np.abs(shift) <= 2 * UNSEEN_SHARE))


def in_new_bounds(agent: Any, old: Spec, new: Spec, dataset: DatasetArrays | None, scaling: Scaling) -> Any:
    """The agent, converted to the new action bounds.

    Critics and plain actors are changed exactly. One with a tanh is fitted to its own actions in the `dataset`.
    """
    gain, shift = change_of_bounds(old, new)

    def moved(node: Tree) -> Tree:
        if isinstance(node, Trained):  # Its optimizer's moments have the model's type, and are no weights.
            return replace(node, model=each(node.model), damping=each(node.damping))
        if isinstance(node, Critic):
            return _moved_critic(node, gain, shift)
        if not isinstance(node, AnyActor):
            return node
        actor = _moved_actor(node, gain, shift)
        return _refitted(actor, node, gain, shift, dataset, scaling) if node.tanh_mean else actor

    def each(tree: Tree) -> Tree:
        return jax.tree.map(moved, tree, is_leaf=lambda x: isinstance(x, Trained | Critic | AnyActor))

    return each(jax.device_get(agent))


def _moved_critic(critic: Critic, gain: np.ndarray, shift: np.ndarray) -> Critic:
    """The real actions are its last inputs, if it reads any."""
    weight, bias = map(np.array, _of_layer(0)(critic))
    if weight.shape[1] > critic.network.encoder.size:
        weight[:, -len(gain) :] /= gain
        bias -= weight[:, -len(gain) :] @ shift
    return eqx.tree_at(_of_layer(0), critic, (weight, bias))


def _moved_actor(actor: AnyActor, gain: np.ndarray, shift: np.ndarray) -> AnyActor:
    """Its outputs are any logits, the means, and any spreads."""
    weight, bias = map(np.array, _of_layer(-1)(actor))
    end = actor.network.spec.n_action_features
    means = slice(end - len(gain), end)
    weight[means] *= gain[:, None]
    bias[means] = gain * bias[means] + shift
    if isinstance(actor, SquashedActor):
        bias[end:] += np.log(gain)
    if isinstance(actor, Actor):
        actor = eqx.tree_at(lambda x: x.log_std, actor, np.asarray(actor.log_std) + np.log(gain))
    return eqx.tree_at(_of_layer(-1), actor, (weight, bias))


def _of_layer(index: int) -> Callable[[Any], tuple[Any, Any]]:
    return lambda head: (head.network.mlp.layers[index].weight, head.network.mlp.layers[index].bias)


@jax.jit
def _refitted(first: Any, source: Any, gain: Any, shift: Any, dataset: DatasetArrays, scaling: Scaling) -> Any:
    """From `first`, which is right where the tanh is straight, and whose spreads are kept."""
    optimizer, n = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS)), len(gain)

    def loss(actor: Any, obs: Tree) -> jax.Array:
        outputs, wanted = actor.network(obs), gain[None] * jnp.tanh(source.network(obs)[:, :n]) + shift[None]
        errors = (jnp.tanh(outputs[:, :n]) - wanted) / gain[None]
        spreads = outputs[:, n:] - first.network(obs)[:, n:]
        return (jnp.square(errors).sum() + 0.01 * jnp.square(spreads).sum()) / _BATCH

    def step(carry: Tree, key: jax.Array) -> tuple[Tree, None]:
        actor, moments = carry
        rows = dataset.training[jax.random.randint(key, (_BATCH,), 0, len(dataset.training), jnp.int32)]
        obs = scaling.scale_obs(jax.tree.map(lambda x: x[rows], dataset.observations))
        changes, moments = optimizer.update(jax.grad(loss)(actor, obs), moments)
        return (optax.apply_updates(actor, changes), moments), None

    return jax.lax.scan(step, (first, optimizer.init(first)), jax.random.split(jax.random.key(0), _STEPS))[0][0]
