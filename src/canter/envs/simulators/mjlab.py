"""mjlab's `ManagerBasedRlEnv`. It gives the final observation if it is told to leave resets to its caller."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.simulators.simulator import Simulator, TensorStep, replaced
from canter.errors import EnvError
from canter.steps import Tree


class Mjlab(Simulator):
    """Steps an mjlab env with `auto_reset` off, and then resets the envs that ended."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers, layers[-1].max_episode_length)
        resets_alone = "env_ids" in inspect.signature(self.base.observation_manager.compute).parameters
        if not (resets_alone and hasattr(self.base.cfg, "auto_reset")):
            raise EnvError(
                "This mjlab cannot reset some envs and leave the others' observations alone, which is what gives "
                'the final observation: pip install "mjlab>=1.6.1"'
            )

    def trace(self) -> list[Any]:
        return [self.base.obs_buf]

    def _step(self, actions: Tree) -> TensorStep:
        with replaced(self.base.cfg, "auto_reset", False):
            step = self._read(*self.env.step(actions))
        if not len(ended := step.ended.nonzero()[:, 0]):
            return step
        obs, info = self.env.reset(env_ids=ended)
        return step._replace(obs=self._own(obs), log=step.log | self._log(info), infos=self._with_reset(step, info))

    def _with_reset(self, step: TensorStep, info: Any) -> dict[str, Any]:
        """The step's infos, filled in from the reset's info, which has the totals of the finished episodes."""
        later = self._infos(info)
        return {key: x.where(~x.isnan(), later[key]) for key, x in step.infos.items()}

    def _as_gymnasium(self, space: Any) -> spaces.Space:
        """Convert one of mjlab's own space classes to Gymnasium's."""
        if isinstance(space, spaces.Space):
            return space
        if hasattr(space, "spaces"):
            return spaces.Dict({key: self._as_gymnasium(part) for key, part in space.spaces.items()})
        low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=space.dtype)
