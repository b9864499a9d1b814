"""How a run learns that starts from a trained policy, which its first updates must not destroy.

A critic that knows nothing of the env, a replay that is nearly empty and the first steps of a fresh optimizer all push
a policy at random. So it is held while the others settle, and its steps then grow to their full size.
An actor that climbs a critic is also anchored to its first actions, ever more loosely.
"""

import copy
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Trained
from canter.algorithms.parts.optimize import Anchor, Damping
from canter.networks.heads import AnyActor
from canter.primitives.moments import Moments
from canter.steps import Spec, Steps, Tree
from canter.training.acting import Behaviour
from canter.training.replay.choice import Placement
from canter.training.replay.dataset import DatasetArrays
from canter.training.rule import LearningRule
from canter.training.state import LearnerState, Report, as_real
from canter.training.warm_start.layout import Layout

_HELD_SHARE = 0.1
_MOST_HELD_STEPS, _MOST_HELD_ITERATIONS = 20_000, 10
_GROWING = 3
"""How many times as long as the hold it takes steps to grow from `_FIRST_SHARE`, by equal factors."""
_FIRST_SHARE = 0.01
_FIRST_PRICE, _STEPS_TO_HALF_PRICE = 0.15, 100_000


class WarmRule(LearningRule):
    """The learning rule of a run with `init_from`.

    `tanh_mean` is that of the source's actor. No actions are uniform, and each observed entry has its own count.
    """

    def __init__(
        self, algorithm: Algorithm, spec: Spec, placement: Placement, device: Any, tanh_mean: bool | None
    ) -> None:
        self.layout, self._tanh_mean = Layout.of(algorithm, spec), tanh_mean
        trained = [x for x in jax.tree.leaves(self.layout.state, _is_trained) if _is_trained(x)]
        self.has_critic = not all(flag for x in trained for flag in self._damped(x))
        super().__init__(algorithm, spec, placement, device)

    def behaviour(self, hyper: jax.Array, state: LearnerState, collecting: bool = True) -> Behaviour:
        return super().behaviour(hyper, state, collecting=False)

    def learn(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays | None, steps: Steps
    ) -> tuple[LearnerState, Report]:
        idle = jnp.where(hyper[1] > 0, 0, float(self.data.learning_starts))
        done = hyper[1] + as_real(state.iterations) * float(self.steps_per_iteration)
        return super().learn(hyper, self._scheduled(state, done - idle, hyper[0] - idle), dataset, steps)

    def learn_offline(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays, steps_before: jax.Array
    ) -> tuple[LearnerState, Report]:
        state = self._scheduled(state, as_real(steps_before), hyper[0])
        return super().learn_offline(hyper, state, dataset, steps_before)

    def _scheduled(self, state: LearnerState, done: jax.Array, planned: jax.Array) -> LearnerState:
        most = max(_MOST_HELD_STEPS, _MOST_HELD_ITERATIONS * self.steps_per_iteration)
        held = jnp.clip(_HELD_SHARE * planned, 1, float(most))
        grown = (done / held - self.has_critic) / _GROWING
        share = jnp.where(grown < 0, 0, _FIRST_SHARE ** jnp.clip(1 - grown, 0, 1))
        price = _FIRST_PRICE / (1 + jnp.maximum(done, 0) / _STEPS_TO_HALF_PRICE)

        def schedule(node: Tree) -> Tree:
            if not isinstance(node, Damping):
                return node
            # A later call may move the horizon, and with it the hold.
            scheduled = jnp.maximum(node.scheduled, share)
            return replace(node, scheduled=scheduled, anchor=node.anchor and replace(node.anchor, price=price))

        agent = jax.tree.map(schedule, state.learning.agent, is_leaf=lambda x: isinstance(x, Damping))
        return state.with_learning(agent=agent)

    def _damped(self, names: Trained[Any]) -> tuple[bool, ...]:
        """A temperature or a multiplier answers to the policy, and would run away while that is held."""
        leaves = jax.tree.leaves(names.model)
        is_network = any(len(self.layout.weights.get(name, ())) > 1 for name in leaves) and len(leaves) > 1
        return tuple(name in self.layout.copies or not is_network for name in leaves)

    def _initial_state(self, hyper: jax.Array, words: jax.Array) -> LearnerState:
        state = super()._initial_state(hyper, words)
        named = iter(jax.tree.leaves(self.layout.state, _is_trained))

        def damp(node: Tree) -> Tree:
            names = next(named)
            if not (_is_trained(node) and any(leaves := self._damped(names))):
                return node
            is_anchored = self._plain.takes_anchor and jax.tree.leaves(names.model)[0] in self.layout.copies
            anchor = Anchor(node.model, jnp.full((), _FIRST_PRICE, jnp.float32)) if is_anchored else None
            return replace(node, damping=Damping(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32), leaves, anchor))

        agent = jax.tree.map(damp, state.learning.agent, is_leaf=_is_trained)
        agent = jax.tree.map(self._as_in_source, agent, is_leaf=lambda x: isinstance(x, AnyActor))
        scaling = state.learning.scaling
        return state.with_learning(agent=agent, scaling=replace(scaling, obs=[x and by_entry(x) for x in scaling.obs]))

    def _as_in_source(self, node: Tree) -> Tree:
        if isinstance(node, AnyActor) and self._tanh_mean is not None:
            object.__setattr__(node := copy.copy(node), "tanh_mean", self._tanh_mean)
        return node


def by_entry(moments: Moments) -> Moments:
    return Moments(*(part + 0 * moments.mean if jnp.ndim(part) == 0 else part for part in moments))


def _is_trained(node: Tree) -> bool:
    return isinstance(node, Trained)
