"""Whatever the user passed as `env`, as one thing that can be trained in and evaluated in."""

import contextlib
import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.spaces import Space
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from canter.envs.adapters.env_pool import Pool, is_pool
from canter.envs.adapters.gymnasium_vector import adapt_vector_env, forks_workers
from canter.envs.adapters.gymnax_env import GymnaxEnv, is_gymnax
from canter.envs.adapters.pettingzoo_parallel import TeamEnv, as_one_env, make_as_one_env
from canter.envs.builtin.linear_quadratic import LinearQuadraticEnv
from canter.envs.builtin.ports import port_named
from canter.envs.by_name import env_named, is_maker, is_packaged, names_code
from canter.envs.frame_stacks import frame_stack_of
from canter.envs.jax_env import HostedJaxEnvs, JaxEnv
from canter.envs.masks import gives_mask_in_info, guard_masks, spec_of
from canter.envs.vec_env import Env, HostEnvs, VecEnv, describe_error
from canter.envs.workers import WorkerEnvs
from canter.errors import EnvError, RlError
from canter.team import Team

# A worker pays for its messages once its share of a step takes about this long.
_SECONDS_WORTH_A_WORKER = 200e-6


class EnvSource:
    """An id, `file.py:Name`, an env, a vector env, an EnvPool, a JAX or PettingZoo env, or a maker of those.

    `name` is for display and presets. `id` is set only if the env can be made again from it alone, safely.
    `fixed_n_envs` is set if the user's object decides the number of envs. `frame_stack` is the number of frames in
    each observation, `[frame_stack, ...]`, where an episode's first stack repeats its first frame; otherwise 1.

    Unless `mask_in_info` says whether its info holds an action mask, an env with choices to make is reset to find out.
    """

    def __init__(self, env: Any, mask_in_info: bool | None = None) -> None:
        self.id = env if isinstance(env, str) and not names_code(env) else None
        env = env_named(env) if isinstance(env, str) else env
        if type(env) is LinearQuadraticEnv:  # Its port can be had in any number, and so must it.
            env = functools.partial(copy.deepcopy, env)
        self._make: Callable[[], Any] | None = functools.partial(make_as_one_env, env) if is_maker(env) else None
        first: Any = self._new() if self._make else as_one_env(env)
        first = GymnaxEnv(first) if is_gymnax(first) else first
        self.name = self.id or _name_of(first)
        self.jax_env: JaxEnv | None = _as_jax_env(first) or port_named(self.id or "")
        self._is_native_jax = isinstance(first, JaxEnv)
        self._can_make_more = self._make is not None and not forks_workers(first)  # JAX would not survive a fork.
        self._given: HostEnvs | None = None
        self._compiled_for_evaluation: dict[int, HostEnvs] = {}
        self._spare: Env | None = None
        if self._is_native_jax:
            envs: Any = first
            if not all(isinstance(getattr(first, name, None), Space) for name in ("observation_space", "action_space")):
                raise EnvError(f"{self.name} needs Gymnasium spaces as its observation_space and action_space.")
        elif self._make and not _is_batch(first):
            envs, self._spare = _batch_of(first), first
        else:
            envs = self._given = _batch_of(first)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if self.jax_env or mask_in_info is None:
                mask_in_info = not self.jax_env and gives_mask_in_info(envs)
            team = getattr(first, "team", None)
            self.spec = dataclasses.replace(spec_of(envs, mask_in_info), team=team if isinstance(team, Team) else None)
            self.frame_stack = 1 if self.spec.mask_in_info else frame_stack_of(first)
            on_error.pop_all()
        self.fixed_n_envs = self._given.n_envs if self._given else None

    def open(self, n_envs: int, workers: int | None = 0) -> HostEnvs:
        """Envs to train in, to be handed to `release`. `workers=None` starts as many processes as will pay."""
        if self._given:
            return self._guarded(self._given)
        if self._is_native_jax:
            assert self.jax_env
            return self._guarded(HostedJaxEnvs(self.jax_env, n_envs))
        assert self._make
        workers = self._useful_workers(n_envs) if workers is None else workers
        if workers and n_envs > 1:
            return WorkerEnvs(self._make, n_envs, workers, self.spec.mask_in_info)
        spare, self._spare = self._spare, None
        envs = [spare if index == 0 and spare is not None else self._new() for index in range(n_envs)]
        return self._guarded(VecEnv(envs))

    @property
    def is_registered_here(self) -> bool:
        """Whether its id may mean nothing to another process."""
        return bool(self.id and not self.jax_env and not is_packaged(self.id))

    def recipe(self) -> Any:
        """What another process can make any number of these envs from."""
        if self._given:
            raise EnvError(
                f"Ray workers make their own envs, and cannot share this {self.name} object. "
                "Pass an id, a JaxEnv, or a function that makes one env."
            )
        return self.jax_env if self._is_native_jax else self._make

    def share_opener(self) -> Callable[[range], HostEnvs]:
        """For another process: a function that opens the envs of the given indices."""
        return functools.partial(_open_share, self.recipe(), self.spec.mask_in_info)

    def release(self, envs: HostEnvs) -> None:
        """Close `envs`, unless they are the user's."""
        if not self._given:
            envs.close()

    def close(self) -> None:
        """Close what was made here."""
        for made in (self._spare, self._given if self._make else None):
            if made is not None and hasattr(made, "close"):
                made.close()
        self._spare = None

    @contextlib.contextmanager
    def for_evaluation(self, n_envs: int, training: HostEnvs | None) -> Iterator[HostEnvs]:
        """Up to `n_envs` real envs, apart from the training ones wherever others can be had."""
        if self._is_native_jax:
            if n_envs not in self._compiled_for_evaluation:
                self._compiled_for_evaluation[n_envs] = self.open(n_envs)
            envs = self._compiled_for_evaluation[n_envs]
        elif not self._given:
            envs = self.open(n_envs)
        elif self._can_make_more:
            envs = self._guarded(_batch_of(self._new()))
        else:
            # A copy may share handles with the original, so it is dropped and not closed.
            yield self._guarded(_faithful_copy(self._given) or self._given)
            return
        with contextlib.nullcontext() if share_an_env(envs, training) else contextlib.closing(envs):
            yield envs

    def _guarded(self, envs: HostEnvs) -> HostEnvs:
        return guard_masks(envs, self.spec.mask_in_info)

    def _new(self) -> Any:
        assert self._make
        return _made(self._make)

    def _useful_workers(self, n_envs: int) -> int:
        """Only a package's id is shared out unasked: a user's own env may rely on running in this process."""
        cores = usable_cores()
        if not self.id or not is_packaged(self.id) or min(cores, n_envs) < 2:
            return 0
        spare, self._spare = self._spare, None
        with contextlib.closing(VecEnv([self._new() if spare is None else spare])) as probe:
            seconds = _seconds_per_step(probe)
        return max(0, min(cores, n_envs, int(seconds * n_envs / _SECONDS_WORTH_A_WORKER)) - 1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_an_env(first: HostEnvs, second: HostEnvs | None) -> bool:
    return second is not None and not set(map(id, first.envs)).isdisjoint(map(id, second.envs))


def _made(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The env could not be made: {describe_error(error)}") from error


def _open_share(recipe: Any, mask_in_info: bool, indices: range) -> HostEnvs:
    if isinstance(recipe, JaxEnv):
        return guard_masks(HostedJaxEnvs(recipe, len(indices)), mask_in_info, indices.start)
    return guard_masks(VecEnv([_made(recipe) for _ in indices], first_index=indices.start), mask_in_info, indices.start)


def _seconds_per_step(probe: VecEnv) -> float:
    probe.reset_all(0)
    actions, times = batch_space(probe.action_space, 1), []
    for _ in range(7):
        action, start = actions.sample(), time.perf_counter()
        probe.step(action)
        times.append(time.perf_counter() - start)
    return min(times)


def _as_jax_env(env: Any) -> JaxEnv | None:
    if type(env) is LinearQuadraticEnv:  # A subclass may move otherwise than the port does.
        return env.jax_twin()
    return env if isinstance(env, JaxEnv) else None


def _is_batch(env: Any) -> bool:
    return isinstance(env, VectorEnv | VecEnv) or is_pool(env)


def _batch_of(env: Any) -> HostEnvs:
    if is_pool(env):
        return Pool(env)
    if isinstance(env, VectorEnv):
        return adapt_vector_env(env)
    if isinstance(env, VecEnv):
        return env
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise EnvError(
            "env must be a Gymnasium id, env or vector env, an EnvPool, a JaxEnv, a gymnax env, a PettingZoo parallel "
            f"env, or a function that makes one; got {type(env).__name__}."
        )
    return VecEnv([env])


def _name_of(env: Any) -> str:
    if isinstance(env, GymnaxEnv | TeamEnv):
        return env.name
    env = env.envs[0] if isinstance(env, VecEnv) else env
    return getattr(getattr(env, "spec", None), "id", None) or type(getattr(env, "unwrapped", env)).__name__


def _faithful_copy(envs: HostEnvs) -> HostEnvs | None:
    """None for what holds processes or handles, and for what copies by being built anew, losing later changes."""
    if not isinstance(envs, VecEnv) or any(isinstance(getattr(env, "unwrapped", env), EzPickle) for env in envs.envs):
        return None
    try:
        return copy.deepcopy(envs)
    except Exception:
        return None
