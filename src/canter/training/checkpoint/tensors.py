"""A pytree as named tensors, and back."""

from typing import Any

import jax
import numpy as np

from canter.errors import CheckpointError
from canter.runs.tensor_file import Tensors
from canter.steps import Tree
from canter.training.checkpoint.names import stored_names
from canter.training.jax_internals import is_key, keyed_like, unkeyed


def to_tensors(tree: Tree, prefix: str) -> Tensors:
    """Each leaf under its path, such as `agent.q.model.network.mlp.layers.0.weight`."""
    return {
        name: np.asarray(unkeyed(leaf))
        for name, leaf in zip(stored_names(tree, prefix), jax.tree.leaves(tree), strict=True)
    }


def checked_tensor(tensors: Tensors, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    tensor = tensors.get(name)
    if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
        found = "nothing" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
        raise CheckpointError(
            f"The checkpoint does not fit: {name} must be {dtype}{list(shape)}, but it holds {found}."
        )
    return tensor


def from_tensors(shapes: Tree, tensors: Tensors, prefix: str, device: Any) -> Tree:
    """The inverse of `to_tensors`, for a tree of the expected shapes."""

    def load(name: str, expected: Any) -> jax.Array:
        stored = jax.eval_shape(jax.random.key_data, expected) if is_key(expected) else expected
        tensor = checked_tensor(tensors, name, stored.shape, stored.dtype)
        return keyed_like(expected, jax.device_put(tensor, device, may_alias=False))

    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(load, stored_names(shapes, prefix), leaves))
