"""A stored policy's episodes, as the frames that its env draws."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from canter.envs.adapters.table import adapt
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.envs.vec_env import VecEnv, describe_error
from canter.errors import EnvError
from canter.inference.playing import rounds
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

    def __init__(self, camera: "_Camera", source: EnvSource, policy: Policy, seed: int) -> None:
        self._camera, self._policy, self._seed = camera, policy, seed
        self._envs = source.guard(VecEnv([self._camera]))
        self.fps = self._camera.fps
        self.episodes: list[tuple[float, int, bool]] = []

    def frames(self, n_episodes: int, max_steps: int) -> Iterator[np.ndarray]:
        """One after each reset and each step. Episode i starts from `seed + i`, as in an evaluation."""
        for episode in rounds(self._policy, self._envs, n_episodes, self._seed, max_steps):
            yield self._camera.draw()
            for _ in episode.moves():
                yield self._camera.last_frame
            self.episodes.append((episode.returns.item(), episode.lengths.item(), not episode.cut_off.item()))


@contextlib.contextmanager
def filming(checkpoint: Path, env: Any, setup: EnvSetup, seed: int, deterministic: bool, device: Any) -> Iterator[Film]:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with (
        contextlib.closing(Run.load(checkpoint_path(checkpoint), env, None, {}, device, setup=setup)) as run,
        run.source.for_evaluation(1, None) as envs,
    ):
        renderer = adapt(envs.envs[0]).renderer if envs.n_envs == len(envs.envs) == 1 else None
        if not hasattr(renderer, "render"):
            raise EnvError(
                f"{run.record.env_name} cannot be filmed: that needs one Gymnasium or PettingZoo env with render()."
            )
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")  # Not before now: where EGL is missing, it stops the import.
        policy = Policy(Inference(run.learner), deterministic, (seed, 4), copy=False)
        yield Film(_Camera(envs.envs[0], renderer, run.record.env_name), run.source, policy, seed)


class _Camera:
    """A wrapper that draws after each step, since a `VecEnv` has already reset an env by the time that step returns."""

    def __init__(self, env: Any, renderer: Any, name: str) -> None:
        self.env, self._renderer, self._name = env, renderer, name
        self.observation_space, self.action_space, self.reset = env.observation_space, env.action_space, env.reset
        # Not every maker takes render_mode, and envs look at it only when they draw.
        getattr(self._renderer, "unwrapped", self._renderer).render_mode = "rgb_array"
        self.fps = getattr(self._renderer, "metadata", {}).get("render_fps") or 30
        self.last_frame = np.empty(0)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.draw()
        return result

    def draw(self) -> np.ndarray:
        try:
            frame = self._renderer.render()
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
