"""Checking the observations that a policy is given."""

from typing import Any

import numpy as np

from canter.envs.values import BadValue, as_leaf
from canter.errors import DimensionMismatch


def check_whole_numbers(leaf: Any, value: Any) -> None:
    """Refuse what a cast to the space `leaf` would wrap round or cut short. `value` may have leading axes."""
    if leaf.dtype.kind != "f":
        try:
            as_leaf(leaf, value, np.shape(value)[: np.ndim(value) - len(leaf.shape)], "obs")
        except BadValue as error:
            raise DimensionMismatch(str(error)) from None
