"""The names that a pytree's arrays are stored under.

Canter's classes declare theirs with `stored_as`. In an algorithm's public state, or a user's module, a child has its
field's name. Where an Optax transformation stands in its chain is left out.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from canter.steps import Tree
from canter.stored import STORED_NAMES

_POSITIONS = re.compile(r"(?<=optimizer)(?:\.\d+)+(?=\.)")


def stored_names(tree: Tree, prefix: str) -> list[str]:
    """A name for each leaf, in order, such as `agent.q.model.network.mlp.layers.0.weight`."""
    paths = list(_paths(tree, prefix))
    renamed = without_chain_positions(paths)
    return [renamed[path] for path in paths]


def without_chain_positions(paths: Iterable[str]) -> dict[str, str]:
    """`optimizer.1.0.mu` becomes `optimizer.mu`. A name that then repeats is numbered in order: `count#2`."""
    renamed, seen = {}, Counter[str]()
    for path in sorted(
        paths, key=lambda path: [int(n) for run in _POSITIONS.findall(path) for n in run.split(".")[1:]]
    ):
        seen[name := _POSITIONS.sub("", path)] += 1
        renamed[path] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return renamed


def _paths(node: Any, path: str) -> Iterator[str]:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if jax.tree_util.all_leaves([node]):
        yield path
        return
    names = STORED_NAMES.get(type(node)) or [jax.tree_util.keystr(key, simple=True) for key, _ in children]
    for name, (_, child) in zip(names, children, strict=True):
        yield from _paths(child, f"{path}.{name}")
