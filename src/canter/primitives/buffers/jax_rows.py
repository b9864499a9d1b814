"""A pytree of arrays packed into one row per item, so that adding or sampling is one copy and not one per field."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.errors import DimensionMismatch
from canter.primitives.buffers.fields import Leaf, check_held


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowLayout:
    """Fields of one item size share a block of unsigned integers, bit for bit, so packing wastes no memory."""

    structure: Any
    fields: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, example: Any) -> "RowLayout":
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda item: item, example))
        return cls(structure, tuple((leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves))

    @property
    def widths(self) -> dict[str, int]:
        """The number of columns in each block, by the block's dtype."""
        widths: dict[str, int] = {}
        for shape, dtype in self.fields:
            widths[_block(dtype)] = widths.get(_block(dtype), 0) + math.prod(shape)
        return widths

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.fields)

    def pack(self, items: Any, leading: tuple[int, ...]) -> dict[str, jax.Array]:
        """Items with the `leading` axes, as blocks of shape `[prod(leading), width]`."""
        named, structure = jax.tree.flatten_with_path(items)
        if structure != self.structure:
            raise DimensionMismatch(f"steps has the structure {structure}, but the example had {self.structure}.")
        columns: dict[str, list[jax.Array]] = {block: [] for block in self.widths}
        for (path, leaf), (shape, dtype) in zip(named, self.fields, strict=True):
            name = f"steps{jax.tree_util.keystr(path)}"
            if jnp.shape(leaf) != leading + shape:
                raise DimensionMismatch(f"{name} has shape {jnp.shape(leaf)}, but needs {leading + shape}.")
            check_held(Leaf(name, shape, dtype, keeps_integers=dtype.kind != "b"), leaf)
            flat = jnp.asarray(leaf, dtype).reshape(math.prod(leading), math.prod(shape))
            columns[_block(dtype)].append(flat.view(_block(dtype)))
        return {block: jnp.concatenate(parts, axis=1) for block, parts in columns.items()}

    def unpack(self, blocks: dict[str, jax.Array]) -> Any:
        """The inverse of `pack`, for blocks with any leading axes."""
        leaves, used = [], dict.fromkeys(blocks, 0)
        for shape, dtype in self.fields:
            block = _block(dtype)
            start, used[block] = used[block], used[block] + math.prod(shape)
            columns = blocks[block][..., start : used[block]]
            leaves.append(columns.view(dtype).reshape(columns.shape[:-1] + shape))
        return jax.tree.unflatten(self.structure, leaves)


def _block(dtype: np.dtype) -> str:
    return f"uint{8 * dtype.itemsize}"
