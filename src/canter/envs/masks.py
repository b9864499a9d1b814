"""Action masks of Python envs: moves a mask from `info` into the observation, and checks every mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.arrays import Array, framework_of
from canter.envs.guard import Guard
from canter.envs.members import on_members
from canter.envs.values import as_numbers
from canter.envs.vec_env import HostEnvs, VecStep
from canter.errors import EnvError
from canter.steps import MASK, Spec, Tree, with_mask

NOT_BITS, NO_LEGAL_ACTION = "must hold only 0 and 1, got", "leaves no legal action, but its episode has not ended"


def mask_fault(env: int, fault: str) -> EnvError:
    return EnvError(f"The action mask from env {env} {fault}.")


def gives_mask_in_info(envs: HostEnvs) -> bool:
    """Whether the envs give a mask that their space does not declare. It may reset them to find out."""
    if not _could_use_mask_in_info(Spec(envs.observation_space, envs.action_space)):
        return False
    for batch in envs.envs:
        is_dict = isinstance(envs.observation_space, spaces.Dict)
        if is_dict and isinstance(batch, VectorEnv) and any(on_members(batch.unwrapped, _observes_a_mask)):
            raise EnvError(
                f"The envs' observations have an {MASK!r} entry that their space leaves out, and so the vector env "
                "drops it. Declare it in the space, or pass a function that makes one env."
            )
    envs.reset_all()
    return any(info.get(MASK) is not None for info in envs.reset_infos)


def spec_of(envs: Any, mask_in_info: bool) -> Spec:
    """The `Spec` of these envs. With `mask_in_info`, its observation space includes the mask."""
    spec = Spec(envs.observation_space, envs.action_space)
    if not (mask_in_info and _could_use_mask_in_info(spec)):
        return spec
    joined = with_mask(spec.observation_space, spaces.MultiBinary(sum(spec.action_choices)))
    return Spec(spaces.Dict(joined), spec.action_space, mask_in_info=True)


def guard_masks(envs: HostEnvs, mask_in_info: bool, first_index: int = 0, as_given: bool = False) -> HostEnvs:
    """Wrap `envs` to check masks and give the observations of `spec_of`. Errors number envs from `first_index`."""
    spec = spec_of(envs, mask_in_info)
    if not spec.action_choices or (as_given and not spec.mask_in_info and _could_use_mask_in_info(spec)):
        return Guard(envs)
    guard = _InInfo if spec.mask_in_info else _Unmasked if _could_use_mask_in_info(spec) else _InObservation
    return guard(envs, spec, first_index)


def stack_masks(masks: Sequence[Any], size: int, refuse: Callable[[int, str], Exception]) -> np.ndarray:
    """Check masks and stack them as `[len(masks), size]`. Each is flat, or nested as `Space.sample` takes it."""
    rows = np.empty((len(masks), size))
    for index, mask in enumerate(masks):
        flat = _flattened(mask)
        if flat.dtype.kind not in "biuf":
            raise refuse(index, f"{NOT_BITS} {mask!r}")
        if flat.size != size:
            raise refuse(index, f"has {flat.size} entries, but needs {size}: a 0 or a 1 for each option")
        rows[index] = flat
    legal = rows == 1
    if np.count_nonzero(legal) != np.count_nonzero(rows):
        index = int((legal != rows).any(axis=1).argmax())
        raise refuse(index, f"{NOT_BITS} {masks[index]!r}")
    return legal.view(np.int8)


def leaves_no_action(masks: np.ndarray, choices: Sequence[int]) -> Array:
    """For each row, whether the mask forbids every option of some discrete part of the action."""
    if len(choices) == 1:
        return ~masks.any(axis=1)
    return ~np.logical_or.reduceat(masks != 0, np.cumsum([0, *choices[:-1]]), axis=1).all(axis=1)


def _observes_a_mask(env: Any) -> bool:
    return MASK in env.reset()[0]


def _flattened(mask: Any) -> np.ndarray:
    if framework_of(mask) == "torch":
        mask = as_numbers("The action mask", mask)
    if type(mask) is np.ndarray and mask.dtype != object:
        return mask.ravel()
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        # A Box has no options, and Gymnasium's mask for it is None.
        return np.concatenate([np.empty(0), *(_flattened(part) for part in mask if part is not None)])
    return np.ravel(mask)


def _could_use_mask_in_info(spec: Spec) -> bool:
    space = spec.observation_space
    return bool(spec.action_choices) and not (isinstance(space, spaces.Dict) and MASK in space.spaces)


class _MaskGuard(Guard):
    """The base of the wrappers that check action masks."""

    def __init__(self, envs: HostEnvs, spec: Spec, first_index: int) -> None:
        super().__init__(envs)
        self._choices, self._first_index = spec.action_choices, first_index
        self.observation_space = spec.observation_space

    def _refuse(self, index: int, fault: str) -> EnvError:
        return mask_fault(self._first_index + index, fault)

    def _playable(self, obs: Tree) -> Tree:
        stuck, resetting = leaves_no_action(obs[MASK], self._choices), self._inner.resetting
        if np.count_nonzero(stuck := stuck if resetting is None else stuck & ~resetting):
            raise self._refuse(int(stuck.argmax()), NO_LEGAL_ACTION)
        return obs


class _Unmasked(_MaskGuard):
    """For envs that have no mask: raises if one appears."""

    def reset_all(self, seed: int | None = None) -> Tree:
        obs = super().reset_all(seed)
        self._check(self._inner.reset_infos)
        return obs

    def step(self, actions: Tree) -> VecStep:
        step = self._inner.step(actions)
        for info in step.infos:
            if info and MASK in info:
                self._check(step.infos)
        return step

    def _check(self, infos: Sequence[dict[str, Any]]) -> None:
        for index, info in enumerate(infos):
            if info and info.get(MASK) is not None:
                raise self._refuse(
                    index,
                    f"appeared in info[{MASK!r}] or from action_masks(), but the policy was made for an env whose "
                    "first reset gave none. Give one on every reset and step, or never",
                )


class _InObservation(_MaskGuard):
    """For envs whose observation space declares the mask."""

    def __init__(self, envs: HostEnvs, spec: Spec, first_index: int) -> None:
        super().__init__(envs, spec, first_index)
        spec.action_mask(spec.blank_observation())  # It refuses a space that declares the wrong size.

    def reset_all(self, seed: int | None = None) -> Tree:
        return self._playable(self._bits(super().reset_all(seed)))

    def step(self, actions: Tree) -> VecStep:
        step = self._inner.step(actions)
        self._bits(step.final_obs)
        self._playable(self._bits(step.obs))
        return step

    def _bits(self, obs: Tree) -> Tree:
        """Check that a Box mask holds only 0 and 1. A mask meant to be added to logits has 0 for legal."""
        if isinstance(self.observation_space[MASK], spaces.Box):  # type: ignore[index]
            stack_masks(obs[MASK], sum(self._choices), self._refuse)
        return obs


class _InInfo(_MaskGuard):
    """For envs that give the mask in their info: moves it into the observation."""

    def reset_all(self, seed: int | None = None) -> Tree:
        obs = super().reset_all(seed)
        return self._playable(with_mask(obs, self._masks(self._inner.reset_infos, np.zeros(self.n_envs, bool))))

    def step(self, actions: Tree) -> VecStep:
        step, resetting = self._inner.step(actions), self._inner.resetting
        ended = step.dones
        masks = final_masks = self._masks(step.infos, ended)
        if resetting is not None:
            ended = ended & ~resetting
        if np.count_nonzero(ended):
            starts = self._inner.reset_infos or [{}] * self.n_envs
            first_masks = self._masks([start if end else {} for start, end in zip(starts, ended, strict=True)], ~ended)
            masks = np.where(ended[:, None], first_masks, final_masks)
        obs, final_obs = self._playable(with_mask(step.obs, masks)), with_mask(step.final_obs, final_masks)
        step.obs, step.final_obs = obs, final_obs
        return step

    def _masks(self, infos: Sequence[dict[str, Any]], optional: np.ndarray) -> np.ndarray:
        """Where a mask is optional and left out, every action is legal."""
        masks, size = [info.get(MASK) if info else None for info in infos or [{}] * self.n_envs], sum(self._choices)
        for index in (index for index, mask in enumerate(masks) if mask is None):
            if not optional[index]:
                raise self._refuse(
                    index,
                    f"is missing from info[{MASK!r}], but the policy was made for an env that gives one. "
                    "Only an episode's last step may leave it out",
                )
            masks[index] = np.ones(size, bool)
        return stack_masks(masks, size, self._refuse)
