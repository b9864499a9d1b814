"""A pytree as named tensors, and back."""

from typing import Any

import jax
import numpy as np

from canter.errors import CheckpointError
from canter.runs.tensor_file import Tensors
from canter.steps import Tree
from canter.training.checkpoint.names import stored_names


def to_tensors(tree: Tree, prefix: str) -> Tensors:
    """Each leaf under its path, such as `agent.q.model.network.mlp.layers.0.weight`."""
    return {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in zip(stored_names(tree, prefix), jax.tree.leaves(tree), strict=True)
    }


def from_tensors(shapes: Tree, tensors: Tensors, prefix: str, device: Any) -> Tree:
    """The inverse of `to_tensors`, for a tree of the expected shapes."""

    def load(name: str, expected: Any) -> jax.Array:
        stored = jax.eval_shape(jax.random.key_data, expected) if is_key(expected) else expected
        tensor = tensors.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (stored.shape, stored.dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
            raise CheckpointError(
                f"The checkpoint does not fit: {name} must be {stored.dtype}{list(stored.shape)}, but it holds {found}."
            )
        array = jax.device_put(tensor, device, may_alias=False)
        return jax.random.wrap_key_data(array, dtype=expected.dtype) if is_key(expected) else array

    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(load, stored_names(shapes, prefix), leaves))


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
