"""A stored policy's episodes, as the frames that its env draws."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from canter.envs.adapters.pettingzoo_parallel import TeamEnv
from canter.envs.masks import guard_masks
from canter.envs.vec_env import VecEnv, describe_error
from canter.errors import EnvError
from canter.inference.policy import Inference, Policy
from canter.training.checkpoint.file import checkpoint_path
from canter.training.run import Run

_NEEDS = 'With render_mode "rgb_array", its render() must return [height, width, 3] bytes of one size.'
_ADVICE = {
    "pygame": 'It needs pygame: pip install ".[video]"',
    "GL": "It needs OpenGL. Without a display, install EGL (Debian's libegl1), or OSMesa and set MUJOCO_GL=osmesa.",
}


class Film:
    """As its frames are drawn, `episodes` gains each one's return and length, and whether it ended by itself."""

    def __init__(self, env: Any, name: str, mask_in_info: bool, policy: Policy, seed: int) -> None:
        self._camera, self._policy, self._seed = _Camera(env, name), policy, seed
        self._envs = guard_masks(VecEnv([self._camera]), mask_in_info)
        self.fps = self._camera.fps
        self.episodes: list[tuple[float, int, bool]] = []

    def frames(self, n_episodes: int, max_steps: int) -> Iterator[np.ndarray]:
        """One after each reset and each step. Episode i starts from `seed + i`, as in an evaluation."""
        for episode in range(n_episodes):
            self._policy.reset()
            obs, rewards, total = self._envs.reset_all(self._seed + episode), np.zeros(1), 0.0
            yield self._camera.draw()
            for length in itertools.count(1):
                step = self._envs.step(self._policy.act_on_whole(obs, rewards))
                obs, rewards, total = step.obs, step.rewards, total + step.rewards.item()
                yield self._camera.last_frame
                if step.dones[0] or length == max_steps:
                    break
            self.episodes.append((total, length, step.dones.item()))


@contextlib.contextmanager
def filming(checkpoint: Path, env: Any, seed: int, deterministic: bool, device: Any) -> Iterator[Film]:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with (
        contextlib.closing(Run.load(checkpoint_path(checkpoint), env, None, {}, device)) as run,
        run.source.for_evaluation(1, None) as envs,
    ):
        played = envs.envs[0] if envs.n_envs == len(envs.envs) == 1 else None
        if isinstance(played, gymnasium.vector.VectorEnv) or not hasattr(_drawer(played), "render"):
            raise EnvError(
                f"{run.env_name} cannot be filmed: that needs one Gymnasium or PettingZoo env with render()."
            )
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")  # Not before now: where EGL is missing, it stops the import.
        policy = Policy(Inference(run.learner), deterministic, (seed, 4), copy=False)
        yield Film(played, run.env_name, run.learner.spec.mask_in_info, policy, seed)


class _Camera:
    """An env that is drawn after each step, since a `VecEnv` has already reset it by the time that step returns."""

    def __init__(self, env: Any, name: str) -> None:
        self._env, self._drawer, self._name = env, _drawer(env), name
        self.observation_space, self.action_space, self.reset = env.observation_space, env.action_space, env.reset
        # Not every maker takes render_mode, and envs look at it only when they draw.
        getattr(self._drawer, "unwrapped", self._drawer).render_mode = "rgb_array"
        self.fps = getattr(self._drawer, "metadata", {}).get("render_fps") or 30
        self.last_frame = np.empty(0)

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self.draw()
        return result

    def draw(self) -> np.ndarray:
        try:
            frame = self._drawer.render()
        except Exception as error:
            cause = describe_error(error)
            advice = next((advice for word, advice in _ADVICE.items() if word in cause), _NEEDS)
            raise EnvError(f"{self._name} could not be drawn: {cause}\n{advice}") from error
        is_picture = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)
        if not is_picture or self.last_frame.shape not in ((0,), frame.shape):
            found = f"{frame.dtype}{list(frame.shape)}" if isinstance(frame, np.ndarray) else type(frame).__name__
            raise EnvError(f"{self._name} drew {found}. {_NEEDS}")
        self.last_frame = frame.copy()  # The reset that may follow can draw on the same array.
        return self.last_frame


def _drawer(env: Any) -> Any:
    return env.unwrapped if isinstance(env, TeamEnv) else env
