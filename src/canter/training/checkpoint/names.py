"""The names that a pytree's arrays are stored under.

Canter's classes declare theirs with `stored_as`. In an algorithm's public state, or a user's module, a child has its
field's name.
"""

from collections.abc import Iterator
from typing import Any

import jax

from canter.steps import Tree
from canter.stored import STORED_NAMES


def stored_names(tree: Tree, prefix: str) -> list[str]:
    """A name for each leaf, in order, such as `agent.q.model.network.mlp.layers.0.weight`."""
    return list(_paths(tree, prefix))


def _paths(node: Any, path: str) -> Iterator[str]:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if jax.tree_util.all_leaves([node]):
        yield path
        return
    names = STORED_NAMES.get(type(node)) or [jax.tree_util.keystr(key, simple=True) for key, _ in children]
    for name, (_, child) in zip(names, children, strict=True):
        yield from _paths(child, f"{path}.{name}")
