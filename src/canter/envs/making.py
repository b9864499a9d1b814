"""Making Python envs, in this process or in another. It imports no JAX, which would slow a worker's start."""

from collections.abc import Callable
from typing import Any, NamedTuple

from canter.envs.masks import guard_masks
from canter.envs.normalizers import take_over, taken_over
from canter.envs.seeding import seeded_globals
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


class Reading(NamedTuple):
    """How a run reads its envs.

    One that is `as_given` leaves normalising wrappers running, and does not mind a mask that its policy cannot take.
    """

    mask_in_info: bool
    as_given: bool

    def guard(self, envs: HostEnvs) -> HostEnvs:
        """`envs` as Canter uses them."""
        if not self.as_given:
            envs = taken_over(envs)[0]
        return guard_masks(envs, self.mask_in_info, as_given=self.as_given)


def open_share(make: Callable[[], Env], reading: Reading, seed: tuple[int, ...], indices: range) -> HostEnvs:
    """The envs with these indices in a larger batch."""
    made = []
    for index in indices:
        with seeded_globals(*seed, index):
            made.append(make())
        if not reading.as_given:  # Now, since that may change its space, and another's may have been already.
            take_over(made[-1])
    return guard_masks(VecEnv(made, first_index=indices.start), reading.mask_in_info, indices.start, reading.as_given)
