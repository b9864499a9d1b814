"""Whatever the user passed as `env`, as one thing that can be trained in and evaluated in."""

import contextlib
import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector.utils import batch_space

from canter.envs.adapters.table import adapt
from canter.envs.builtin.ports import port_named
from canter.envs.by_name import env_named, is_maker, is_packaged, names_code
from canter.envs.identity.variant import variant_of
from canter.envs.jax_env import HostedJaxEnvs, JaxEnv
from canter.envs.making import call_maker, make_single, open_share
from canter.envs.masks import gives_mask_in_info, guard_masks, spec_of
from canter.envs.vec_env import Env, HostEnvs, VecEnv
from canter.envs.workers import WorkerEnvs
from canter.errors import EnvError
from canter.runs import signals

# A worker pays for its messages once its share of a step takes about this long.
_SECONDS_WORTH_A_WORKER = 200e-6


class EnvSource:
    """An id, `file.py:Name`, an object that one of the adapters recognises, or a function that makes such an object.

    `name` is for display and presets. `id` is set only if the env can be made again from it alone, safely.
    `variant` says how it differs from the env that its name stands for, and is "" if it does not.
    `fixed_n_envs` is set if the user's object decides the number of envs. `frame_stack` is the number of frames in
    each observation, `[frame_stack, ...]`, where an episode's first stack repeats its first frame; otherwise 1.

    Unless `mask_in_info` says whether its info holds an action mask, an env with choices to make is reset to find out.
    """

    def __init__(self, env: Any, mask_in_info: bool | None = None) -> None:
        self.id = env if isinstance(env, str) and not names_code(env) else None
        given, env = env, env_named(env) if isinstance(env, str) else env
        self._make: Callable[[], Any] | None = env if is_maker(env) else None
        first = adapt(made := call_maker(env) if self._make else env)
        self.variant = variant_of(given, made)
        self._make = self._make or first.make
        self._as_single, self._forks, self._is_copyable = first.as_single, first.forks, first.is_copyable
        self._is_jax_only = first.batch is None
        self.name = self.id or first.name
        self.jax_env = first.jax_env or port_named(self.id or "")
        # With a maker of single envs, the first is kept for later. Any other batch is all that there is to train in.
        self._spare: Env | None = first.batch.envs[0] if first.batch and first.as_single and self._make else None
        self._fixed = first.batch if self._spare is None else None
        self.fixed_n_envs = self._fixed.n_envs if self._fixed else None
        self._compiled_for_evaluation: dict[int, HostEnvs] = {}
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if self.jax_env or not first.batch:
                mask_in_info = False
            elif mask_in_info is None:
                mask_in_info = gives_mask_in_info(first.batch)
            self.spec = dataclasses.replace(spec_of(first.batch or self.jax_env, mask_in_info), team=first.team)
            on_error.pop_all()
        self.frame_stack = 1 if self.spec.mask_in_info else first.frame_stack

    def open(self, n_envs: int, workers: int | None = 0) -> HostEnvs:
        """Envs to train in, to be handed to `release`. `workers=None` starts as many processes as will pay."""
        if self._fixed:
            return self._guarded(self._fixed)
        if self._is_jax_only:
            return self.share_opener()(range(n_envs))
        workers = self._useful_workers(n_envs) if workers is None else workers
        if workers and n_envs > 1:
            return WorkerEnvs(self.share_opener(), n_envs, workers)
        return self._guarded(VecEnv([self._take_single() for _ in range(n_envs)]))

    @property
    def is_registered_here(self) -> bool:
        """Whether its id may mean nothing to another process."""
        return bool(self.id and not self.jax_env and not is_packaged(self.id))

    def recipe(self) -> Any:
        """What another process can make any number of these envs from."""
        if self._fixed:
            raise EnvError(
                f"Ray workers make their own envs, and cannot share this {self.name} object. "
                "Pass an id, a JaxEnv, or a function that makes one env."
            )
        if self._is_jax_only:
            return self.jax_env
        assert self._make and self._as_single
        return functools.partial(make_single, self._make, self._as_single)

    def share_opener(self) -> Callable[[range], HostEnvs]:
        """For another process: a function that opens the envs of the given indices."""
        if self._is_jax_only:
            return functools.partial(_open_jax_share, self.recipe())
        return functools.partial(open_share, self.recipe(), self.spec.mask_in_info)

    def release(self, envs: HostEnvs) -> None:
        """Close `envs`, unless they are the user's."""
        if not self._fixed:
            envs.close()

    def close(self) -> None:
        """Close what was made here."""
        for made in (self._spare, self._fixed if self._make else None):
            if made is not None and hasattr(made, "close"):
                with signals.interruptible():
                    made.close()
        self._spare = None

    @contextlib.contextmanager
    def for_evaluation(self, n_envs: int, training: HostEnvs | None) -> Iterator[HostEnvs]:
        """Up to `n_envs` real envs, apart from the training ones wherever others can be had."""
        if self._is_jax_only:
            if n_envs not in self._compiled_for_evaluation:
                self._compiled_for_evaluation[n_envs] = self.open(n_envs)
            envs = self._compiled_for_evaluation[n_envs]
        elif not self._fixed:
            envs = self.open(n_envs)
        elif self._make and not self._forks:
            batch = adapt(call_maker(self._make)).batch
            assert batch
            envs = self._guarded(batch)
        else:
            # A copy may share handles with the original, so it is dropped and not closed.
            yield self._guarded(_copy_if_possible(self._fixed) if self._is_copyable else self._fixed)
            return
        with contextlib.nullcontext() if share_an_env(envs, training) else contextlib.closing(envs):
            yield envs

    def _guarded(self, envs: HostEnvs) -> HostEnvs:
        return guard_masks(envs, self.spec.mask_in_info)

    def _take_single(self) -> Env:
        spare, self._spare = self._spare, None
        return self.recipe()() if spare is None else spare

    def _useful_workers(self, n_envs: int) -> int:
        """Only a package's id is shared out unasked: a user's own env may rely on running in this process."""
        cores = usable_cores()
        if not self.id or not is_packaged(self.id) or min(cores, n_envs) < 2:
            return 0
        with contextlib.closing(VecEnv([self._take_single()])) as probe, signals.interruptible():
            seconds = _seconds_per_step(probe)
        return max(0, min(cores, n_envs, int(seconds * n_envs / _SECONDS_WORTH_A_WORKER)) - 1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_an_env(first: HostEnvs, second: HostEnvs | None) -> bool:
    return second is not None and not set(map(id, first.envs)).isdisjoint(map(id, second.envs))


def _open_jax_share(env: JaxEnv, indices: range) -> HostEnvs:
    return guard_masks(HostedJaxEnvs(env, len(indices)), False, indices.start)


def _seconds_per_step(probe: VecEnv) -> float:
    probe.reset_all(0)
    actions, times = batch_space(probe.action_space, 1), []
    for _ in range(7):
        action, start = actions.sample(), time.perf_counter()
        probe.step(action)
        times.append(time.perf_counter() - start)
    return min(times)


def _copy_if_possible(envs: HostEnvs) -> HostEnvs:
    try:
        return copy.deepcopy(envs)
    except Exception:  # It holds a process or a handle.
        return envs
