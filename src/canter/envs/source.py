"""`EnvSource`, which opens envs for training and evaluation from whatever the user passed as `env`."""

import contextlib
import copy
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from canter.envs.adapters.base import Adapted
from canter.envs.adapters.table import adapt
from canter.envs.builtin.ports import port_named
from canter.envs.by_name import is_packaged, names_code
from canter.envs.identity.code import code_of
from canter.envs.identity.text import argument_text
from canter.envs.identity.variant import variant_of
from canter.envs.jax_batch import HostedJaxEnvs, gives_undeclared_mask
from canter.envs.jax_env import JaxEnv
from canter.envs.jax_wrappers import MaskDeclared, StackedFrames, WithOptions
from canter.envs.making import Reading, call_maker, make_single, open_share
from canter.envs.masks import gives_mask_in_info, guard_masks, spec_of
from canter.envs.normalizers import taken_over
from canter.envs.recipe import Recipe
from canter.envs.seeding import position, seeded_globals
from canter.envs.setup import EnvSetup
from canter.envs.vec_env import Env, HostEnvs, VecEnv
from canter.envs.workers import WorkerEnvs
from canter.envs.wrappers import innermost
from canter.envs.wrapping import is_gymnasiums
from canter.errors import EnvError
from canter.machine import usable_cores
from canter.runs import signals
from canter.spaces import leaves, text_entries
from canter.steps import MASK, Spec, Tree

# A worker is worth the cost of its messages once its share of a step takes about this long.
_SECONDS_WORTH_A_WORKER = 200e-6
_TRAINING, _EVALUATION = 6, 7  # These keep apart the streams that envs are made with.
_LARGE = 1e4  # Below it, float32 still tells thousandths apart.


class EnvSource:
    """Describes a run's env, and opens batches of it for training and evaluation.

    Args:
        env: An id, `file.py:Name`, an object that an adapter recognizes, or a function that makes such an object.
        seed: Seeds `np.random` and `random` while an env is made.
        trained: The spec of an existing policy. Without it, an env with discrete actions is reset to look for a mask.
        setup: The env's arguments, wrappers, reset options and info keys.
        n_frames: The number of observations to stack.
        inherited: Arguments that were meant for another env; see `Recipe`.

    Attributes:
        name: The name for display and presets.
        id: The env's id, if the env can safely be made again from that alone.
        variant: How the env differs from the standard env of its name, or "" if it does not.
        bare_variant: The part of `variant` that the env object shows without the function that made it.
        code: A fingerprint of the user's own classes.
        fixed_n_envs: The number of envs, if the user's object decides it.
        frame_stack: The number of frames in each observation, `[frame_stack, ...]`, if an episode's first stack
            repeats its first frame; otherwise 1.
        config: The config keys that replace normalization wrappers.
        roles: The env library's own `actor_obs` and `critic_obs`.
        simulator: The env as a `Simulator`, if it steps batches of tensors.
        device: The device of those tensors.
    """

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        trained: Spec | None = None,
        setup: EnvSetup | None = None,
        n_frames: int = 1,
        inherited: Mapping[str, Any] | None = None,
    ) -> None:
        setup = setup or EnvSetup()
        self.id = str(env) if isinstance(env, str) and not names_code(env) else None
        self.given, self.info_keys, self._seed = env, setup.info_keys, seed
        recipe = Recipe(env, setup.env_kwargs, setup.wrappers, inherited)
        self.arguments = recipe.kwargs
        dataclasses.replace(setup, env_kwargs=recipe.kwargs).require("env_kwargs", "wrappers", "reset_options")
        self._make, self._has_own_wrappers = recipe.make, not all(map(is_gymnasiums, setup.wrappers))
        with seeded_globals(seed, _TRAINING, 0):
            before = position()
            first = adapt(made := (layers := recipe.first()).env)
            is_made_at_random = position() != before
        self.variant, self.code, self.doubled = recipe.variant(layers), code_of(made), layers.doubled
        self.bare_variant = self.variant if self.id or not self._make else variant_of(None, made)
        has_port = not (setup.wrappers or setup.reset_options or (recipe.kwargs and self.variant))
        if options := [x for pair in sorted(setup.reset_options.items()) if (x := argument_text(*pair))]:
            told = f"reset options {', '.join(options)}"
            self.variant, self.bare_variant = (f"{x}, {told}" if x else told for x in (self.variant, self.bare_variant))
        self._make = self._make or first.make
        self._as_single, self._forks, self._is_copyable = first.as_single, first.forks, first.is_copyable
        self._is_jax_only = first.batch is None
        self.name, self.is_simulator = self.id or first.name, first.is_simulator
        self.simulator, self.device = first.simulator, str(first.simulator.device) if first.simulator else None
        self.roles = {key: entries for key in ("actor_obs", "critic_obs") if (entries := getattr(first, key))}
        self.jax_env = first.jax_env or (port_named(self.id or "") if has_port else None)
        if self.jax_env and setup.reset_options:
            self.jax_env = WithOptions(self.jax_env, setup.reset_options) if self._is_jax_only else None
        if first.batch and setup.info_keys:  # A port has no info.
            self.jax_env = None
        # With a maker of single envs, the first is kept for later. Any other batch is all that there is to train in.
        self._spare: Env | None = first.batch.envs[0] if first.batch and first.as_single and self._make else None
        self._fixed = first.batch if self._spare is None else None
        self.fixed_n_envs = self._fixed.n_envs if self._fixed else None
        self._compiled_for_evaluation: dict[int, HostEnvs] = {}
        with contextlib.ExitStack() as on_error, seeded_globals(seed):
            on_error.callback(self.close)
            if self.simulator:
                self.simulator.info_keys = setup.info_keys
                if setup.reset_options:
                    raise EnvError(f"Reset options were given, but {self.name} is a simulator, which takes none.")
            as_given = bool(trained and trained.env_as_given)
            batch, keys = taken_over(first.batch) if first.batch and not as_given else (first.batch, set())
            self.config = dict.fromkeys(sorted(keys), True)
            reading = Reading(False, as_given, setup.info_keys, setup.reset_options, n_frames)
            batch = batch and reading.adjusted(batch)
            self._reading = reading._replace(mask_in_info=self._find_mask(batch, trained))
            if n_frames > 1:
                _check_stackable(first)
                self.jax_env = self.jax_env and StackedFrames(self.jax_env, n_frames)
            spec = spec_of(batch or self.jax_env, self._reading.mask_in_info)
            self.spec = dataclasses.replace(spec, team=first.team, mask_in_info=self._reading.mask_in_info)
            on_error.pop_all()
        if self._spare is not None and is_made_at_random:  # It could stand for no other seed, and for no evaluation.
            self.close()
        is_video = isinstance(space := self.spec.observation_space, spaces.Box) and space.dtype == np.uint8
        self.frame_stack = 1 if self.spec.mask_in_info else n_frames if is_video and n_frames > 1 else first.frame_stack
        _tell_of_changes(self.config, [] if trained else text_entries(_declared_space(made)))

    def spec_for(self, normalize_obs: bool) -> Spec:
        """The spec, with origins to subtract if observations are so large that float32 would lose their changes."""
        space = self.spec.observation_space
        if not normalize_obs or self.jax_env or self.simulator or not any(_is_wide(leaf) for (leaf,) in leaves(space)):
            return self.spec
        with seeded_globals(self._seed), contextlib.ExitStack() as stack:
            if self._spare is None:
                envs = stack.enter_context(self.for_evaluation(1, None))
            else:
                envs = self.guard(VecEnv([self._spare]))
            return with_origins(self.spec, envs.reset_all(0))

    def open(self, n_envs: int, workers: int | None = 0, seed: int = 0) -> HostEnvs:
        """Open envs to train in, to be closed by `release`. `workers=None` starts as many processes as help."""
        if self._fixed:
            return self.guard(self._fixed)
        if self._is_jax_only:
            return self.share_opener(seed)(range(n_envs))
        workers = self._useful_workers(n_envs) if workers is None else workers
        if workers and n_envs > 1:
            return WorkerEnvs(self.share_opener(seed), n_envs, workers)
        return open_share(self._take_single, self._reading, (seed, _TRAINING), range(n_envs))

    def guard(self, envs: HostEnvs) -> HostEnvs:
        """`envs` with the run's masks, info keys, reset options and frame stacking applied."""
        return self._reading.guard(envs)

    @property
    def real_jax_env(self) -> JaxEnv | None:
        """`jax_env`, unless that is only a port of the real env."""
        return self.jax_env if self._is_jax_only else None

    @property
    def is_registered_here(self) -> bool:
        """Whether the id may be registered only in this process."""
        return bool(self.id and not self.jax_env and not is_packaged(self.id))

    def recipe(self) -> Any:
        """A JAX env or a picklable function, from which another process can make any number of these envs."""
        if self.simulator:
            raise EnvError(f"{self.name} is a simulator, which steps all of its envs here. Leave out n_workers.")
        if self._fixed:
            raise EnvError(
                f"Ray workers make their own envs, and cannot share this {self.name} object. "
                "Pass an id, a JaxEnv, or a function that makes one env."
            )
        if self._is_jax_only:
            return self.jax_env
        assert self._make and self._as_single
        return functools.partial(make_single, self._make, self._as_single)

    def share_opener(self, seed: int) -> Callable[[range], HostEnvs]:
        """For another process: a function that opens the envs of the given indices."""
        if self._is_jax_only:
            return functools.partial(_open_jax_share, self.recipe(), self.info_keys)
        return functools.partial(open_share, self.recipe(), self._reading, (seed, _TRAINING))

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
        """Open up to `n_envs` real envs, never ports. The training envs are borrowed only as a last resort."""
        with seeded_globals(self._seed, _EVALUATION), contextlib.ExitStack() as stack:
            envs, is_new = self._other_envs(n_envs)
            if self.simulator:
                stack.enter_context(self.simulator.borrowed())
            if is_new and not share_an_env(envs, training or self._fixed):
                stack.callback(envs.close)
            yield envs

    def _other_envs(self, n_envs: int) -> tuple[HostEnvs, bool]:
        """Envs to evaluate in, and whether they are new and must be closed afterward."""
        if self._is_jax_only:
            if n_envs not in self._compiled_for_evaluation:
                self._compiled_for_evaluation[n_envs] = self.open(n_envs)
            return self._compiled_for_evaluation[n_envs], False
        if not self._fixed:
            return open_share(self._take_single, self._reading, (self._seed, _EVALUATION), range(n_envs)), True
        if self._make and not self._forks and not self.simulator:  # A process may have room for only one.
            batch = adapt(call_maker(self._make)).batch
            assert batch
            return self.guard(batch), True
        # A copy may share handles with the original, so it is dropped and not closed.
        return self.guard(_copy_if_possible(self._fixed) if self._is_copyable else self._fixed), False

    def _find_mask(self, batch: HostEnvs | None, trained: Spec | None) -> bool:
        """Whether the env gives an action mask that its observation space does not declare."""
        if not self.jax_env:
            assert batch
            return trained.mask_in_info if trained else gives_mask_in_info(batch)
        is_ignored = trained and trained.env_as_given and not trained.mask_in_info
        if batch or is_ignored or not gives_undeclared_mask(self.jax_env):
            return False
        self.jax_env = MaskDeclared(self.jax_env)
        return True

    def _take_single(self) -> Env:
        spare, self._spare = self._spare, None
        return self.recipe()() if spare is None else spare

    def _useful_workers(self, n_envs: int) -> int:
        """How many workers to start by default. None for a user's own env, which may need this process."""
        cores = usable_cores()
        if not self.id or not is_packaged(self.id) or self._has_own_wrappers or min(cores, n_envs) < 2:
            return 0
        with (
            seeded_globals(0),
            contextlib.closing(self._reading._replace(info_keys=()).adjusted(VecEnv([self._take_single()]))) as probe,
            signals.interruptible(),
        ):
            seconds = _seconds_per_step(probe)
        return max(0, min(cores, n_envs, int(seconds * n_envs / _SECONDS_WORTH_A_WORKER)) - 1)


def with_origins(spec: Spec, observations: Tree) -> Spec:
    """`spec` with the first observation as the origin of each entry that is large and wider than float32."""
    first = [np.float64(x[0]) * _is_wide(leaf) for leaf, x in leaves(spec.observation_space, observations)]
    origins = [np.where(np.isfinite(x) & (np.abs(x) >= _LARGE), x, 0) for x in first]
    if not any(x.any() for x in origins):
        return spec
    return dataclasses.replace(spec, origins=tuple(x if x.any() else None for x in origins))


def share_an_env(first: HostEnvs, second: HostEnvs | None) -> bool:
    return second is not None and any(innermost(x) is innermost(y) for x in first.envs for y in second.envs)


def _check_stackable(env: Adapted) -> None:
    if env.frame_stack > 1:
        raise EnvError(f"frame_stack is set, but this env stacks {env.frame_stack} frames already. Leave the key out.")
    if env.team:
        raise EnvError("frame_stack is for an env with one agent. Stack each agent's observations in a wrapper.")


def _declared_space(made: Any) -> Any:
    return getattr(made, "single_observation_space", None) or getattr(made, "observation_space", None)


def _tell_of_changes(config: dict[str, bool], left_out: list[str]) -> None:
    if "normalize_obs" in config:
        warnings.warn(
            "The env's NormalizeObservation is bypassed, and normalize_obs does its job, so that checkpoints and "
            "exports hold the statistics. Give predict the raw observations of an env without that wrapper.",
            stacklevel=4,
        )
    if left_out:
        warnings.warn(f"A policy reads no text, so it does not see the observation's {left_out}.", stacklevel=4)


def _is_wide(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and not np.can_cast(leaf.dtype, np.float32)


def _open_jax_share(env: JaxEnv, info_keys: Sequence[str], indices: range) -> HostEnvs:
    return guard_masks(HostedJaxEnvs(env, len(indices), indices.start, info_keys), False, indices.start)


def _seconds_per_step(probe: HostEnvs) -> float:
    """The shortest of a few random steps of one env. A board game gets legal moves, since any other is an error."""
    obs = probe.reset_all(0)
    actions, times = batch_space(probe.action_space, 1), []
    is_masked = isinstance(probe.action_space, spaces.Discrete) and isinstance(obs, dict) and MASK in obs
    for _ in range(7):
        action = actions.sample((np.ravel(obs[MASK] != 0).astype(np.int8),) if is_masked else None)
        start = time.perf_counter()
        obs = probe.step(action).obs
        times.append(time.perf_counter() - start)
    return min(times)


def _copy_if_possible(envs: HostEnvs) -> HostEnvs:
    try:
        return copy.deepcopy(envs)
    except Exception:  # It holds a process or a handle.
        return envs
