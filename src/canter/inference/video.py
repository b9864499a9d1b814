"""A stored policy's episodes, as the frames that its env draws."""

import contextlib
import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.envs.jax_batch import HostedJaxEnvs
from canter.envs.jax_env import BatchedJaxEnv, JaxEnv
from canter.envs.setup import EnvSetup
from canter.envs.vec_env import HostEnvs, VecEnv, describe_error
from canter.errors import EnvError
from canter.inference.filmed import Filmed, renderer_of
from canter.inference.match_choice import match_for
from canter.inference.matches import Match
from canter.inference.playing import rounds
from canter.inference.policy import Inference
from canter.training.backend import as_default
from canter.training.checkpoint.file import checkpoint_path
from canter.training.loading import load_run
from canter.training.run import Run

_NEEDS = 'With render_mode "rgb_array", its render() must return [height, width, 3] bytes of one size.'
_ADVICE = {
    "pygame": 'It needs pygame: pip install ".[video]"',
    "GL": "It needs OpenGL. Without a display, install EGL (Debian's libegl1), or OSMesa and set MUJOCO_GL=osmesa.",
}


class Film:
    """A stored policy's episodes, as frames.

    As its frames are drawn, `episodes` gains each one's return and length, and whether it ended by itself.

    With several agents, `own_returns` gains their returns and their teams'. A return that would mix sides is NaN.
    """

    def __init__(self, envs: HostEnvs, draw: Callable[[], np.ndarray], fps: float, match: Match, seed: int) -> None:
        self._envs, self._match, self._seed = match.seated(envs), match, seed
        self._draw, self.fps = draw, fps
        self.episodes: list[tuple[float, int, bool]] = []
        self.own_returns: list[dict[str, float]] = []

    def frames(self, n_episodes: int, max_steps: int) -> Iterator[np.ndarray]:
        """One after each reset and each step. Episode i starts from `seed + i`, as in an evaluation."""
        for episode in rounds(self._match.player, self._envs, n_episodes, self._seed, max_steps):
            yield self._draw()
            for _ in episode.moves():
                yield self._draw()
            total = self._match.own_return(len(self.episodes), episode.returns.item())
            self.episodes.append((total, episode.lengths.item(), not episode.cut_off.item()))
            self.own_returns.append(episode.infos[0])


@contextlib.contextmanager
def filming(
    checkpoint: Path,
    env: Any,
    setup: EnvSetup,
    seed: int,
    deterministic: bool,
    device: Any,
    opponent: Any = None,
    opening_moves: int | None = None,
) -> Iterator[Film]:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with contextlib.closing(_load(checkpoint, env, setup, device)) as run:
        name = run.record.env_name
        match = match_for(run, Inference(run.learner), opponent, opening_moves, deterministic, seed)
        if jax_env := run.source.real_jax_env:
            hosted = HostedJaxEnvs(jax_env, 1, restarts=False)
            camera = _Camera(lambda: jax_env.render(_own_state(jax_env, hosted)), name)
            with as_default(run.learner.device):
                yield Film(hosted, camera.draw, jax_env.render_fps, match, seed)
            return
        with run.source.for_evaluation(1, None) as envs:
            renderer = renderer_of(envs)
            if not hasattr(renderer, "render"):
                raise _no_render(name)
            # Not every maker takes render_mode, and envs look at it only when they draw.
            getattr(renderer, "unwrapped", renderer).render_mode = "rgb_array"
            filmed = Filmed(envs.envs[0], _Camera(renderer.render, name).draw)
            fps = getattr(renderer, "metadata", {}).get("render_fps") or 30
            yield Film(run.source.guard(VecEnv([filmed])), filmed.frame, fps, match, seed)


def _load(checkpoint: Path, env: Any, setup: EnvSetup, device: Any) -> Run:
    """MuJoCo chooses its OpenGL when it is imported, and that fails if the one that it is told of is missing."""
    is_headless = sys.platform == "linux" and "DISPLAY" not in os.environ
    if is_headless and (found := next(filter(ctypes.util.find_library, ("EGL", "OSMesa")), None)):
        os.environ.setdefault("MUJOCO_GL", found.lower())
    run = load_run(checkpoint_path(checkpoint), env, device=device, setup=setup)
    if is_headless:
        os.environ.setdefault("MUJOCO_GL", "egl")  # Without a display, GLFW would end the process.
    return run


def _own_state(env: JaxEnv, hosted: HostedJaxEnvs) -> Any:
    return hosted.states if isinstance(env, BatchedJaxEnv) else jax.tree.map(lambda x: x[0], hosted.states)


def _no_render(name: str) -> EnvError:
    return EnvError(f"{name} cannot be filmed: that needs one Gymnasium, PettingZoo or JAX env with render().")


class _Camera:
    def __init__(self, render: Callable[[], Any], name: str) -> None:
        self._render, self._name = render, name
        self._shape: tuple[int, ...] | None = None

    def draw(self) -> np.ndarray:
        try:
            frame = self._render()
        except Exception as error:
            if isinstance(error, EnvError):
                raise
            if type(error) is NotImplementedError and not error.args:
                raise _no_render(self._name) from error
            cause = describe_error(error)
            advice = next((advice for word, advice in _ADVICE.items() if word in cause), _NEEDS)
            raise EnvError(f"{self._name} could not be drawn: {cause}\n{advice}") from error
        frame = np.asarray(frame) if isinstance(frame, jax.Array) else frame
        is_picture = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)
        if not is_picture or self._shape not in (None, frame.shape):
            found = f"{frame.dtype}{list(frame.shape)}" if isinstance(frame, np.ndarray) else type(frame).__name__
            raise EnvError(f"{self._name} drew {found}. {_NEEDS}")
        self._shape = frame.shape
        return frame.copy()  # The reset that may follow can draw on the same array.
