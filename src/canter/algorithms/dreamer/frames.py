"""Windows of transitions, laid out as the stream of observations that a world model reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.steps import Steps, Tree


class Frames(NamedTuple):
    """`[time, batch, ...]`. An episode's final observation and the next one's first are frames of their own.

    A frame has `arrived` if a step from the frame before led to it; `reward`, `terminated` and `ended` are that step's.
    `action` is the one taken next, and means nothing in a final frame.
    """

    obs: Tree
    action: Tree
    arrived: jax.Array
    first: jax.Array
    reward: jax.Array
    terminated: jax.Array
    ended: jax.Array

    @classmethod
    def of(cls, steps: Steps) -> "Frames":
        """One frame more than there are steps. Each episode's end pushes a step off the window's far end."""
        time, batch = steps.reward.shape
        frame, column = jnp.arange(time + 1)[:, None], jnp.arange(batch)[None]
        arrivals = frames_of_steps(steps.ended) + 1
        step = (arrivals[None] < frame[:, None]).sum(axis=1)
        arrived = arrivals[step, column] == frame

        def shown(before: jax.Array, after: jax.Array) -> jax.Array:
            return jnp.concatenate([before, after])[step + time * arrived, column]

        return cls(
            jax.tree.map(shown, steps.obs, steps.next_obs),
            jax.tree.map(lambda x: x[jnp.minimum(step + arrived, time - 1), column], steps.action),
            arrived,
            ~arrived & ((frame > 0) | steps.first[:1]),
            jnp.where(arrived, steps.reward[step, column], 0),
            arrived & steps.terminated[step, column],
            arrived & steps.ended[step, column],
        )


def frames_of_steps(ended: jax.Array) -> jax.Array:
    """The frame that shows each step's `obs`, `[time, batch]`. One past the last frame was pushed off the window."""
    counts = ended.astype(jnp.int32)
    return jnp.arange(len(ended))[:, None] + jnp.cumsum(counts, axis=0) - counts


def decisions(steps: Steps, repeated: jax.Array, n: int) -> Steps:
    """The first `n` decisions in each window, each as one step that also spans the `repeated` steps after it."""
    owner = (jnp.cumsum(~repeated, axis=0) - 1)[None]
    index = jnp.arange(n)[:, None, None]
    start, last = (owner < index).sum(axis=1), (owner <= index).sum(axis=1) - 1
    column = jnp.arange(repeated.shape[1])[None]
    before, after = (jax.tree.map(lambda x, at=at: x[at, column], steps) for at in (start, last))
    reward = jnp.where(owner == index, steps.reward[None], 0).sum(axis=1)
    return before._replace(
        reward=reward, terminated=after.terminated, truncated=after.truncated, next_obs=after.next_obs
    )
