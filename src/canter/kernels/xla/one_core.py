"""Whether the program that is being traced will run on one CPU core, where the count of operations sets its speed."""

from typing import Any

import jax

on_one_core = jax.make_user_context(default_value=False)
"""It is set while such a program is traced. No other program uses the kernels."""


def computed_once(tree: Any) -> Any:
    """XLA would otherwise repeat a long elementwise chain, such as a random draw, in each operation that reads it."""
    return jax.lax.optimization_barrier(tree) if on_one_core.value else tree
