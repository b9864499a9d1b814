"""A fast path for the commonest way to act. It runs little Python, since each line is slow after a compiled call."""

from math import isfinite
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from canter.inference.act_step import ActStep
from canter.inference.inputs import FEW
from canter.steps import Spec
from canter.training.jax_internals import shared_with_host

_MOST_OPTIONS = 4096


class PlainStep:
    """From one vector of floats to a Discrete or float32 action that depends on nothing else.

    It gives None for whatever it is unsure of, which must then take the way that has every check.
    """

    def __init__(self, step: ActStep, spec: Spec, device: Any) -> None:
        self._run, self._device, self._shape = step.run, device, spec.observation_space.shape
        self.picked = step.picked
        self._is_short = spec.observation_space.shape[0] <= FEW  # type: ignore[index]
        # NumPy's scalars cannot be changed, so the same ones can be handed out again.
        options = spec.decode_action(np.arange(*spec.action_choices)) if spec.action_choices else ()
        self._options = dict(enumerate(options))
        self._idle: list[tuple[np.ndarray, jax.Array]] = []

    @classmethod
    def of(cls, step: ActStep, spec: Spec, device: Any) -> "PlainStep | None":
        """`step` is for one env."""
        seen, done = spec.observation_space, spec.action_space
        is_plain = done.n <= _MOST_OPTIONS if isinstance(done, spaces.Discrete) else step.decodes and _is_vector(done)
        if not (_is_vector(seen) and is_plain and step.reads_only_obs) or spec.origins:
            return None
        plain = cls(step, spec, device)
        return plain if plain._add_input() else None

    def act(self, weights: list[jax.Array], obs: Any) -> Any:
        """`weights` are those that have been `picked`."""
        if type(obs) is not np.ndarray or obs.shape != self._shape or obs.dtype.kind != "f":
            return None
        try:
            shared = host, argument = self._idle.pop()  # No other thread can have it until it is put back.
        except IndexError:
            self._add_input()
            return None
        host[...] = obs
        if not (isfinite(sum(host.tolist())) if self._is_short else np.isfinite(host).all()):
            self._idle.append(shared)
            return None
        result = np.asarray(self._run(*weights, argument)[0])
        self._idle.append(shared)
        if self._options:
            return self._options.get(result.item())
        action = result[0].copy()
        return action if isfinite(sum(action.tolist())) else None

    def _add_input(self) -> bool:
        if pair := shared_with_host(jax.ShapeDtypeStruct((1, *(self._shape or ())), np.float32), self._device):
            self._idle.append((pair[0][0], pair[1]))
        return bool(pair)


def _is_vector(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and len(space.shape) == 1
