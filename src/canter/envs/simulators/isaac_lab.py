"""Isaac Lab's `ManagerBasedRLEnv` and `DirectRLEnv`, which reset inside `step` and lose the final observation.

Their own `compute_final_obs` leaves an observation's history a step behind, and advances the state of filters and noise
models in every env. So the observation is taken here, just before the reset, on scratch copies of that state.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.envs.simulators.scratch import on_scratch_copies
from canter.envs.simulators.simulator import Simulator, TensorStep, replaced
from canter.errors import EnvError
from canter.steps import Tree

# Isaac Lab's classes whose state observing may change. Assets and sensors only refresh their caches.
_STATEFUL = {
    "CircularBuffer",
    "DelayBuffer",
    "ManagerTermBase",
    "ModifierBase",
    "NoiseModel",
    "ObservationManager",
    "ObservationTermCfg",
}
_BY_MASK = "_reset_envs_from_buffer"


class IsaacLab(Simulator):
    """Steps an Isaac Lab env, and hooks its reset to capture final observations."""

    def __init__(self, layers: Sequence[Any], has_managers: bool) -> None:
        super().__init__(layers, layers[-1].max_episode_length)
        base, self._has_managers = self.base, has_managers
        self._packages = {type(x).__module__.partition(".")[0] for x in (base, base.cfg)} - {"isaaclab"}
        # A task that overrides it may reset by mask, without `_reset_idx`.
        resets_by_mask = sum(_BY_MASK in vars(cls) for cls in type(base).__mro__) > 1
        self._hooked = _BY_MASK if resets_by_mask else "_reset_idx"
        self._final_obs: Tree = None
        self._timed_out: torch.Tensor | None = None
        self._missed = torch.zeros(self.n_envs, dtype=torch.bool, device=self.device)

    def trace(self) -> list[Any]:
        return [getattr(self.base, name, None) for name in ("obs_buf", "reset_buf")]

    def cut_episodes(self, limits: np.ndarray) -> bool:
        """Only for a manager-based env. A direct task may step all the physics as it resets, as Factory's do."""
        return self._has_managers and super().cut_episodes(limits)

    def explain_fault(self) -> None:
        if self._missed.any():
            self._missed.zero_()
            raise EnvError(
                f"{type(self.base).__name__} reached a time limit without calling its {self._hooked}, so the final "
                "observation could not be taken. Nothing was learned from it. Reset envs in that method."
            )

    def _step(self, actions: Tree) -> TensorStep:
        self._final_obs, self._timed_out, base = None, None, self.base
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(base, self._hooked, self._observing_first(getattr(base, self._hooked))))
            stack.enter_context(replaced(base.cfg, "compute_final_obs", False))
            if not self._has_managers:
                stack.enter_context(replaced(base, "_get_dones", functools.partial(self._dones, base._get_dones)))
            step = self._read(*self.env.step(actions))
        if self._timed_out is not None:
            step = step._replace(terminated=step.terminated & ~self._timed_out)
        if self._final_obs is not None:
            return step._replace(final_obs=self._final_obs)
        # The host does not know whether any episode has ended, so one that has is marked to be found later.
        missed = step.truncated & ~step.terminated
        self._missed |= missed
        return step._replace(rewards=step.rewards.masked_fill_(missed, torch.nan))

    def _dones(self, get_dones: Callable[[], Any]) -> Any:
        """Many direct tasks return `time_out, time_out`, which says nothing of a termination at the time limit."""
        terminated, truncated = get_dones()
        if terminated is truncated:
            self._timed_out = self.base.episode_length_buf >= self.base.max_episode_length - 1
        return terminated, truncated

    def _own_action(self, leaf: Any, action: torch.Tensor) -> torch.Tensor:
        action = super()._own_action(leaf, action)
        return action[:, None] if isinstance(leaf, spaces.Discrete) else action

    def _observing_first(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._final_obs is None:
                with on_scratch_copies(self.base, self._is_stateful, self.n_envs):
                    self._final_obs = self._own(self._observe())
            return reset(*args, **kwargs)

        return hook

    def _observe(self) -> Tree:
        base = self.base
        if self._has_managers:
            compute = base.observation_manager.compute
            # Before it had this parameter, it always updated the history.
            has_parameter = "update_history" in inspect.signature(compute).parameters
            return compute(update_history=True) if has_parameter else compute()
        if hasattr(base, "_compute_observations"):
            return base._compute_observations()
        obs = dict(base._get_observations())
        if base.cfg.observation_noise_model:
            noise = base._observation_noise_model
            obs["policy"] = (noise if callable(noise) else noise.apply)(obs["policy"])
        return obs

    def _is_stateful(self, held: Any) -> bool:
        """Whether `held` is of a `_STATEFUL` class, or is a plain helper object from the task's own package."""
        classes = type(held).__mro__[:-1]
        if any(cls.__name__ in _STATEFUL for cls in classes):
            return True
        return bool(classes) and all(cls.__module__.partition(".")[0] in self._packages for cls in classes)
