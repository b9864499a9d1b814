"""Makes Python envs, in this process or in a worker. It imports no JAX, which would slow a worker's start."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from canter.envs.frame_stack import StackedEnvs
from canter.envs.infos import InfoReader
from canter.envs.masks import guard_masks
from canter.envs.normalizers import take_over, taken_over
from canter.envs.seeding import seeded_globals
from canter.envs.vec_env import Env, HostEnvs, VecEnv, describe_error
from canter.envs.wrappers import innermost, layers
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
    """What a run applies to a batch of Python envs: mask handling, info keys, reset options and frame stacking.

    With `as_given`, normalization wrappers stay active, and a mask that the policy cannot take is ignored.
    """

    mask_in_info: bool
    as_given: bool
    info_keys: Sequence[str] = ()
    reset_options: Mapping[str, Any] | None = None
    frame_stack: int = 1

    def guard(self, envs: HostEnvs, first_index: int = 0) -> HostEnvs:
        """`envs` with all of these settings applied."""
        if not self.as_given:
            envs = taken_over(envs)[0]
        return guard_masks(self.adjusted(envs, first_index), self.mask_in_info, first_index, self.as_given)

    def adjusted(self, envs: Any, first_index: int = 0) -> HostEnvs:
        """`envs` with the info keys, reset options and frame stacking, but no handling of masks or normalization."""
        if type(envs) is VecEnv and (self.info_keys or self.reset_options):  # The user's own is left as it is.
            envs = VecEnv(envs.envs, first_index=first_index)
            envs._reset_options = self.reset_options
        elif self.reset_options:
            raise EnvError(
                "Reset options were given, but this vector env resets its members by itself, without them. "
                "Pass an id, or a function that makes one env."
            )
        if self.reset_options and _ignores_options(env := envs.envs[0]):
            raise EnvError(
                f"Reset options were given ({', '.join(self.reset_options)}), but "
                f"{type(innermost(env)).__name__}.reset never reads its `options`."
            )
        if self.info_keys:
            envs._info_reader = InfoReader(self.info_keys, warns=not first_index)
        return envs if self.frame_stack == 1 else StackedEnvs(envs, self.frame_stack)


def open_share(make: Callable[[], Env], reading: Reading, seed: tuple[int, ...], indices: range) -> HostEnvs:
    """Make the envs that have these indices in a larger batch."""
    made = []
    for index in indices:
        with seeded_globals(*seed, index):
            made.append(make())
        if not reading.as_given:  # Now, since that may change its space, and another's may have been already.
            take_over(made[-1])
    envs = reading.adjusted(VecEnv(made, first_index=indices.start), indices.start)
    return guard_masks(envs, reading.mask_in_info, indices.start, reading.as_given)


def _ignores_options(env: Any) -> bool:
    """Whether no layer's `reset` reads `options`, which most envs accept only because Gymnasium requires it.

    A held-out set that was chosen by ignored options would silently be the training set.
    """
    for layer in layers(env):
        reset = inspect.unwrap(layer.reset)
        if str(getattr(reset, "__module__", "")).startswith(("gymnasium.core", "gymnasium.wrappers")):
            continue
        code = getattr(reset, "__code__", None)
        if code is None or code.co_flags & inspect.CO_VARKEYWORDS or "options" in code.co_cellvars:
            return False
        if any(op.opname.startswith("LOAD_FAST") and "options" in op.argval for op in dis.get_instructions(code)):
            return False
    return True
