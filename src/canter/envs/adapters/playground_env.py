"""MuJoCo Playground's envs, and any others with Brax's interface, as `JaxEnv`s."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.mjx_models import Randomized, on_jax, pick_from
from canter.envs.adapters.mjx_stepping import DRAWN, Stepping
from canter.envs.identity.suites import flattened, record_arguments
from canter.envs.jax_env import JaxEnv, key_like
from canter.envs.vec_env import describe_error
from canter.envs.wrappers import innermost, layers
from canter.errors import EnvError, RlError, unknown_name
from canter.steps import Tree

_LIBRARIES = ("brax.", "mujoco_playground.")
_RANDOMIZING = "BraxDomainRandomizationVmapWrapper"
# Canter does the work of these. They would drop the final observation, and begin every episode from one state.
_FOR_TRAINING = {
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
    _RANDOMIZING,
}
_PRESERVED = "AutoResetWrapper_preserve_info"  # The entry of `info` that Playground keeps through a reset.
_STATE, _PRIVILEGED = "state", "privileged_state"
_HEIGHT, _WIDTH = 360, 480
_WILD = 1e10  # From here on MuJoCo itself takes a simulation to have diverged.


def playground_named(name: str) -> Callable[..., Any]:
    from mujoco_playground import dm_control_suite, locomotion, manipulation

    # Unlike the registry's own list, these have what the user has registered.
    known = (*dm_control_suite.ALL_ENVS, *locomotion.ALL_ENVS, *manipulation.ALL_ENVS)
    if name not in known:
        raise EnvError(str(unknown_name("Playground env", name, known)))
    return functools.partial(_make, name)


def _make(name: str, /, domain_randomization: bool = False, **overrides: Any) -> Any:
    from mujoco_playground import registry

    defaults, overrides = flattened(registry.get_default_config(name).to_dict()), flattened(overrides)
    if unknown := [key for key in overrides if key not in defaults]:
        raise EnvError(str(unknown_name(f"key in {name}'s config:", unknown[0], [*defaults, "domain_randomization"])))
    if overrides.pop("impl", "jax") != "jax" or overrides.get("vision"):
        raise EnvError("Canter runs Playground's envs with impl='jax', and not on Warp, which vision=True needs too.")
    env = registry.load(name, config_overrides=overrides | ({"impl": "jax"} if "impl" in defaults else {}))
    record_arguments(env, overrides, defaults)
    if not domain_randomization:
        return env
    if (randomize := registry.get_domain_randomizer(name)) is None:
        raise EnvError(f"domain_randomization is set, but Playground has no randomizer for {name}.")
    return Randomized(env, randomize)


def adapt_playground(env: Any) -> Adapted | None:
    # Reading a property may run the env.
    has_sizes = any(inspect.getattr_static(layer, "action_size", None) is not None for layer in layers(env))
    if not has_sizes or hasattr(env, "action_space"):
        return None
    jax_env = PlaygroundEnv(*_without_training_wrappers(on_jax(env)))
    adapted = Adapted(name_of(jax_env.env), jax_env=jax_env, is_simulator=True)
    entries = getattr(jax_env.observation_space, "spaces", {})
    if _STATE in entries and _PRIVILEGED in entries:
        return adapted._replace(
            actor_obs=tuple(key for key in entries if key != _PRIVILEGED), critic_obs=(_PRIVILEGED,)
        )
    return adapted


def _without_training_wrappers(env: Any) -> tuple[Any, int, int]:
    """Remove Brax's training wrappers. Returns the env, `episode_length` and `action_repeat`."""
    name, timed, randomizing = name_of(env), None, None
    while _is_librarys(env) and type(env).__name__ in _FOR_TRAINING:
        timed = env if type(env).__name__ == "EpisodeWrapper" else timed
        randomizing = env if type(env).__name__ == _RANDOMIZING else randomizing
        env = env.env
    for layer in filter(_is_librarys, layers(env)):
        if (kind := type(layer).__name__) in _FOR_TRAINING or kind.endswith("VmapWrapper"):
            raise EnvError(
                f"{name} is wrapped in {kind}, which Canter cannot take off. Canter batches, truncates and resets envs "
                "itself, so leave that wrapper out."
            )
    settings = timed or getattr(env, "_config", env)
    length, repeat = getattr(settings, "episode_length", None), getattr(settings, "action_repeat", 1)
    if length is None:
        raise EnvError(f"{name} has no time limit. Give it an episode_length, or wrap it in Brax's EpisodeWrapper.")
    if not all(isinstance(x, int | np.integer) and x > 0 for x in (length, repeat)):
        raise EnvError(
            f"episode_length and action_repeat must be whole numbers above 0, got {length!r} and {repeat!r}."
        )
    if randomizing:
        env = Randomized(env, functools.partial(pick_from, randomizing._mjx_model_v, randomizing._in_axes))
    return env, length, repeat


def _is_librarys(env: Any) -> bool:
    return type(env).__module__.startswith(_LIBRARIES)


class PlaygroundEnv(JaxEnv):
    """A Playground or Brax env as a `JaxEnv`. Its state is the `(state, sums)` pair of `Stepping`."""

    costly_reset = True

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        self.env, self._repeat = env, action_repeat
        self.max_episode_steps = math.ceil(episode_length / action_repeat)
        self.render_fps = 1 / (float(getattr(env, "dt", 1 / 30)) * action_repeat)
        # AlohaHandOver observes the time, and winds it back to 0 in the last step. So its time limit is a true end.
        self._shows_its_clock = type(innermost(env)).__name__ == "HandOver"
        self._stepping = self._traced()
        self.observation_space = _space_of(self._stepping.obs)
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)

    def _traced(self) -> Stepping:
        try:
            return Stepping(self.env, self._repeat)
        except RlError:
            raise
        except Exception as error:
            raise EnvError(f"{name_of(self.env)} failed in reset or step: {describe_error(error)}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_stepping", "_renderer")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._stepping = self._traced()

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state = self._stepping.reset(jax.random.key_data(key))
        return state, state[0].obs

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        (after, sums), reward = self._stepping.step(state, action)
        # Only some tasks end an episode whose physics has diverged. No value is read from a terminal observation.
        diverged = _is_wild(self._stepping.motion(after)) | ((after.done != 0) & _is_wild((after.obs, reward)))
        ends = diverged | (after.info["_steps"] == 0) if self._shows_its_clock else diverged
        obs = jax.tree.map(functools.partial(jnp.where, diverged), state[0].obs, after.obs)
        reward = jnp.where(diverged & _is_wild(reward), 0, reward)
        info = {"sum": sums, "diverged": diverged, **after.metrics}
        if "success" in info:  # It may last one step, after which the task sets another target.
            info.setdefault("is_success", sums["success"] > 0)
        return (after, sums), obs, reward, jnp.where(ends, 1, after.done), False, info

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        start, sums = state
        info = start.info | {name: x for name, x in last[0].info.items() if name == _PRESERVED}
        if "rng" in info:  # Episodes that share a start must not share their noise.
            info["rng"] = key_like(info["rng"], key)
        return (start.replace(info=info), sums), obs

    def render(self, state: Tree) -> np.ndarray:
        state = state[0]
        if not hasattr(self.env, "mj_model"):
            return self.env.render([getattr(state, "pipeline_state", state)])[0]
        import mujoco

        # Playground's own render opens a new OpenGL context at every call.
        model, data = self.env.mj_model, mujoco.MjData(self.env.mj_model)
        for name in DRAWN:
            setattr(data, name, state.data[name])
        mujoco.mj_forward(model, data)
        cameras = [model.camera(index).name for index in range(model.ncam)]
        self._renderer.update_scene(data, camera="track" if "track" in cameras else 0 if cameras else -1)
        return self._renderer.render()

    @functools.cached_property
    def _renderer(self) -> Any:
        import mujoco

        buffer = self.env.mj_model.vis.global_
        return mujoco.Renderer(self.env.mj_model, min(_HEIGHT, buffer.offheight), min(_WIDTH, buffer.offwidth))


def _is_wild(tree: Tree) -> jax.Array:
    return ~jnp.array([(jnp.abs(x) < _WILD).all() for x in jax.tree.leaves(tree)], bool).all()


def _space_of(obs: Any) -> spaces.Space:
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in obs.items()})
    if obs.dtype == np.uint8:
        return spaces.Box(0, 255, obs.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, obs.shape, np.float32)
