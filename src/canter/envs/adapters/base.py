"""The result that every env adapter returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from canter.envs.vec_env import Env, HostEnvs
from canter.team import Team

if TYPE_CHECKING:  # Worker processes import adapters, and need no JAX.
    from canter.envs.jax_env import JaxEnv
    from canter.envs.simulators.simulator import Simulator


class Adapted(NamedTuple):
    """A user's env object behind Canter's interfaces. It has a `batch`, a `jax_env`, or both."""

    name: str
    batch: HostEnvs | None = None  # The object, stepped from Python. A single env is a batch of one.
    jax_env: "JaxEnv | None" = None  # The object as pure functions, or a JAX port of it.
    as_single: Callable[[Any], Env] | None = None  # For a single env: turns another of its kind into an `Env`.
    make: Callable[[], Any] | None = None  # Makes more such objects, if that needs no function from the user.
    renderer: Any = None  # For a single env: the object that may have `render`.
    team: Team | None = None
    frame_stack: int = 1
    is_copyable: bool = False  # Whether a deep copy of `batch`, if one can be made, behaves as the original.
    forks: bool = False  # Whether making the object forks this process, which is unsafe once JAX runs.
    actor_obs: tuple[str, ...] | None = None  # Where the suite marks entries as privileged: the others.
    critic_obs: tuple[str, ...] | None = None  # What the suite means a critic to read.
    is_simulator: bool = False  # Whether a step is costly, and gains much from a wide batch.
    simulator: "Simulator | None" = None  # The object as batches of tensors. It has a `batch` too.


def name_of(env: Any) -> str:
    """The env's Gymnasium id, or else the name of its class."""
    return getattr(getattr(env, "spec", None), "id", None) or type(getattr(env, "unwrapped", env)).__name__
