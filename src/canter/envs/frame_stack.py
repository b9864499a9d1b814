"""Frame stacking: each observation becomes the latest few, oldest first. An episode's first frame fills its stack."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from canter.envs.guard import Guard
from canter.envs.vec_env import HostEnvs, VecStep
from canter.errors import DimensionMismatch
from canter.spaces import map_space
from canter.steps import MASK, Tree


def stacked_space(space: spaces.Space, n_frames: int) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, x if k == MASK else stacked_space(x, n_frames)) for k, x in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([stacked_space(part, n_frames) for part in space.spaces])
    if isinstance(space, spaces.MultiDiscrete):  # Gymnasium would make it a Box, whose entries are not categories.
        nvec, start = (np.stack([x] * n_frames) for x in (space.nvec, space.start))
        return spaces.MultiDiscrete(nvec, space.dtype, start=start)
    return (
        spaces.MultiBinary((n_frames, *space.shape))
        if isinstance(space, spaces.MultiBinary)
        else batch_space(space, n_frames)
    )


def map_frames(work: Callable[..., Any], space: spaces.Space, frame: Tree, *others: Tree) -> Tree:
    """Apply `work(leaf, *arrays)` to each part of an observation except the action mask, which is never stacked."""
    if isinstance(space, spaces.Dict):
        return {
            key: frame[key] if key == MASK else map_frames(work, part, frame[key], *(x[key] for x in others))
            for key, part in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(map_frames(work, *parts) for parts in zip(space.spaces, frame, *others, strict=True))
    return work(space, frame, *others)


def first_stack(space: spaces.Space, frames: Tree, n_frames: int) -> Tree:
    """An episode's first stack: a batch of frames, `[n, ...]`, repeated to `[n, n_frames, ...]`."""
    return map_frames(lambda _, x: np.repeat(np.asarray(x)[:, None], n_frames, axis=1), space, frames)


def next_stack(space: spaces.Space, frames: Tree, stack: Tree) -> Tree:
    return map_frames(
        lambda _, x, old: np.concatenate([old[:, 1:], np.asarray(x)[:, None]], axis=1), space, frames, stack
    )


class RecentFrames:
    """Stacks frames for a policy that is given one observation, or one batch, at a time. `space` is the stack's."""

    def __init__(self, space: spaces.Space, n_frames: int) -> None:
        self._space, self._frames = space, deque[Tree](maxlen=n_frames)

    def push(self, obs: Tree) -> Tree:
        def stack(leaf: Any, *frames: Any) -> np.ndarray:
            shapes, needed = {np.shape(frame) for frame in frames}, leaf.shape[1:]
            if len(shapes) > 1 or needed not in (np.shape(frames[0]), np.shape(frames[0])[1:]):
                raise DimensionMismatch(
                    f"obs has shape {np.shape(frames[0])}, but needs {needed}, or that after the same batch axis as in "
                    "the step before. The policy stacks the frames itself."
                )
            return np.stack([*frames[1:], frames[0]], axis=-len(leaf.shape))

        obs = map_space(lambda _, x: np.array(x), self._space, obs)
        n_earlier = (self._frames.maxlen or 1) - 1
        earlier = list(self._frames)[-n_earlier:] or [obs] * n_earlier
        stacked = map_frames(stack, self._space, obs, *earlier)
        self._frames.extend([*earlier, obs])
        return stacked


class StackedEnvs(Guard):
    """Wraps a batch of Python envs to stack their last `n_frames` observations."""

    def __init__(self, envs: HostEnvs, n_frames: int) -> None:
        super().__init__(envs)
        self._n_frames, self.observation_space = n_frames, stacked_space(envs.observation_space, n_frames)

    def reset_all(self, seed: int | None = None) -> Tree:
        self._stack = first_stack(self.observation_space, self._inner.reset_all(seed), self._n_frames)
        return self._stack

    def step(self, actions: Tree) -> VecStep:
        idle, space = self._inner.resetting, self.observation_space
        step = self._inner.step(actions)
        step.final_obs = stack = next_stack(space, step.final_obs, self._stack)
        if np.count_nonzero(starts := step.dones if idle is None else idle):
            fresh = first_stack(space, step.obs, self._n_frames)
            stack = map_space(
                lambda _, new, old: np.where(starts.reshape(-1, *[1] * (old.ndim - 1)), new, old), space, fresh, stack
            )
            if idle is not None:
                step.final_obs = stack
        step.obs = self._stack = stack
        return step
