"""Layer sizes that follow the size of a problem."""

import math

from gymnasium import spaces

from canter.networks.images import LARGE_IMAGE, image_axes
from canter.spaces import choice_sizes, leaves
from canter.steps import Spec


def image_side(spec: Spec) -> int:
    """The shorter side of the observation's largest image, or 0."""
    found = ((leaf, image_axes(leaf)) for (leaf,) in leaves(spec.observation_space))
    return max((min(leaf.shape[axis] for axis in axes) for leaf, axes in found if axes), default=0)


def problem_size(spec: Spec) -> int:
    """The numbers in an observation and an action, with each discrete value as one-hot."""
    sizes = (
        sum(choice_sizes(leaf)) if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) else math.prod(leaf.shape)
        for (leaf,) in leaves(spec.observation_space)
    )
    return sum(sizes) + spec.n_action_features


def width_for(spec: Spec, widths: tuple[int, int, int]) -> int:
    """The first of `widths` up to a problem size of 10, the second up to 32, and the third beyond."""
    size = problem_size(spec)
    return widths[(size > 10) + (size > 32)]


def hidden_sizes_for(spec: Spec, has_images: bool, widths: tuple[int, int, int]) -> tuple[int, ...]:
    if has_images:  # The convolutions are the first layers.
        return (512,) if image_side(spec) >= LARGE_IMAGE else (128,)
    return (width_for(spec, widths),) * 2
