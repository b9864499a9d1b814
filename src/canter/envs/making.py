"""Making Python envs, in this process or in another. It imports no JAX, which would slow a worker's start."""

from collections.abc import Callable
from typing import Any

from canter.envs.masks import guard_masks
from canter.envs.vec_env import Env, HostEnvs, VecEnv, describe_error
from canter.errors import EnvError, RlError
from canter.runs import signals


def call_maker(make: Callable[[], Any]) -> Any:
    try:
        with signals.interruptible():
            return make()
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The env could not be made: {describe_error(error)}") from error


def make_single(make: Callable[[], Any], as_single: Callable[[Any], Env]) -> Env:
    return as_single(call_maker(make))


def open_share(make: Callable[[], Env], mask_in_info: bool, indices: range) -> HostEnvs:
    """The envs with these indices in a larger batch."""
    return guard_masks(VecEnv([make() for _ in indices], first_index=indices.start), mask_in_info, indices.start)
