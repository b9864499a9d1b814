"""Drawing a later step of the same episode from replay.

Each stored step has a mark: twice the number of its episode, plus 1 if it ends that. Nothing is written back when an
episode ends, so a stored row never changes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.arrays import Array, namespace
from canter.steps import Steps


class Future(NamedTuple):
    """For each step of a batch, `[window, batch]`: the `goal` that was achieved `ahead` steps on, in its episode.

    With 0 it is the step's own outcome. `ahead` is negative for a step whose outcome is unknown.
    """

    goal: Array
    ahead: Array


def episode_marks(steps: Steps, last: Array) -> Array:
    """`[time, env]` uint32, which go on from each env's `last` stored one. Any reset starts a new episode."""
    xp = namespace(last)
    starts = steps.first | xp.concat([last[None] % 2 == 1, steps.ended[:-1]])
    episodes = last[None] // 2 + xp.cumulative_sum(xp.astype(starts, xp.uint32), axis=0, dtype=xp.uint32)
    return 2 * episodes + xp.astype(steps.ended, xp.uint32)


def steps_left(mark_after: Callable[[Array], Array], age: Array, most: int) -> Array:
    """How many stored steps follow each one in its episode, by bisection.

    `age` counts its env's newer steps, at most `most`. `mark_after(n)` is the mark that is stored n steps on.
    """
    xp, start = np if isinstance(age, np.ndarray) else jnp, age * 0
    own = mark_after(start) // 2

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high + 1) // 2
        is_inside = mark_after(middle) // 2 == own
        return xp.where(is_inside, middle, low), xp.where(is_inside, high, middle - 1)

    bounds = start, age
    if xp is jnp:
        return jax.lax.fori_loop(0, most.bit_length(), halve, bounds)[0]
    for turn in range(most.bit_length()):
        bounds = halve(turn, bounds)
    return bounds[0]
