"""ManiSkill's envs. `ManiSkillVectorEnv` resets them and keeps the final observation; without it, that is done here."""

from collections.abc import Sequence
from typing import Any

from canter.envs.simulators.simulator import Simulator, TensorStep
from canter.steps import Tree


class ManiSkill(Simulator):
    """Steps a ManiSkill env, with or without `ManiSkillVectorEnv`."""

    success_key = "success"

    def __init__(self, layers: Sequence[Any]) -> None:
        limits = [vars(layer).get("_max_episode_steps") for layer in layers]
        super().__init__(layers, next(filter(None, limits), None))
        self._resets_itself = any(vars(layer).get("auto_reset") for layer in layers[:-1])

    def trace(self) -> list[Any]:
        return [getattr(self.base, "_last_obs", None)]

    def _step(self, actions: Tree) -> TensorStep:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        step = self._read(obs, rewards, terminated, truncated, info.get("final_info", info))
        if "final_observation" in info:
            return step._replace(final_obs=self._own(info["final_observation"]))
        if self._resets_itself or not len(ended := step.ended.nonzero()[:, 0]):
            return step
        return step._replace(obs=self._own(self.env.reset(options={"env_idx": ended})[0]))
