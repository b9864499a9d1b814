"""Which arrays of an algorithm's state are its policy, and which are other weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Delay, Trained
from canter.steps import Spec, Tree
from canter.training.checkpoint.names import stored_names


class Layout(NamedTuple):
    """The names of an algorithm's arrays, by role.

    `state` and `policy` have a stored name in place of each array.

    `weights` has the shapes of all but optimizers and counters. `copies` leads from each array that starts as one of
    the policy's, as a target network's does, to that one.
    """

    state: Any
    policy: Any
    weights: dict[str, tuple[int, ...]]
    copies: dict[str, str]

    @classmethod
    def of(cls, algorithm: Algorithm, spec: Spec) -> "Layout":
        found = []
        jax.eval_shape(lambda: found.append(cls._of_state(algorithm.at(0.0).init(jax.random.key(0), spec))))
        return found[0]

    @classmethod
    def _of_state(cls, state: Any) -> "Layout":
        arrays, structure = jax.tree.flatten(state)
        names = stored_names(state, "agent")
        named, by_name = jax.tree.unflatten(structure, names), dict(zip(names, arrays, strict=True))
        kept = jax.tree.leaves(jax.tree.map(_model_of, named, is_leaf=_is_or_has_bookkeeping))
        weights = {x: jnp.shape(by_name[x]) for x in kept if jnp.issubdtype(jnp.result_type(by_name[x]), jnp.floating)}
        # Of an array's several names, that of the network being trained comes last, and so stands.
        name_of = {id(by_name[x]): x for x in sorted(weights, key=lambda name: ".model" in name)}
        policy = jax.tree.map(lambda x: name_of.get(id(x)), state.policy)
        in_policy = set(jax.tree.leaves(policy))
        return cls(named, policy, weights, {x: y for x in weights if (y := name_of[id(by_name[x])]) in in_policy})


def _is_or_has_bookkeeping(node: Tree) -> bool:
    return isinstance(node, Trained | Delay) or type(node).__module__.startswith("optax.")


def _model_of(node: Tree) -> Tree:
    return node.model if isinstance(node, Trained) else None if _is_or_has_bookkeeping(node) else node
