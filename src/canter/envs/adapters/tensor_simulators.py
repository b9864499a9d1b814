"""Isaac Lab, ManiSkill and mjlab, which step batches of PyTorch tensors, and the wrappers that they come in."""

from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.wrappers import keeps_observations
from canter.errors import EnvError

_INNER = ("env", "_env", "_wrapped_env")
_FOR_ANY_BATCH = ("OrderEnforcing", "PassiveEnvChecker", "RecordVideo")
_ISAAC_LAB, _MANI_SKILL, _MJLAB = "Isaac Lab", "ManiSkill", "mjlab"


def adapt_simulator(env: Any) -> Adapted | None:
    layers = _layers(env)
    base = layers[-1]
    if any(_is(x, "isaaclab", "DirectMARLEnv") for x in (base, getattr(base, "__dict__", {}).get("env"))):
        raise EnvError("Isaac Lab's DirectMARLEnv is not supported. Use a ManagerBasedRLEnv or a DirectRLEnv.")
    if _is(base, "isaaclab", "ManagerBasedRLEnv", "DirectRLEnv"):
        suite = _ISAAC_LAB
    elif _is(base, "mjlab", "ManagerBasedRlEnv"):
        suite = _MJLAB
    elif _is(base, "mani_skill", "BaseEnv") and not any(map(_gives_numpy, layers)):
        suite = _MANI_SKILL
    else:
        return None
    clip = None
    if type(env).__name__ == "RslRlVecEnvWrapper":  # All that it adds is a clip.
        clip, layers = env.clip_actions, layers[1:]
    _check_wrappers(layers[:-1], suite)
    return _adapted(layers, suite, clip)


def _adapted(layers: list[Any], suite: str, clip: float | None) -> Adapted:
    from canter.envs.simulators import hosted, isaac_lab, mani_skill, mjlab

    if suite == _ISAAC_LAB:
        simulator: Any = isaac_lab.IsaacLab(layers, _is(layers[-1], "isaaclab", "ManagerBasedRLEnv"))
    else:
        simulator = (mjlab.Mjlab if suite == _MJLAB else mani_skill.ManiSkill)(layers)
    if clip is not None:
        simulator.clip_actions(clip)
    adapted = Adapted(name_of(layers[0]), hosted.HostedSimulator(simulator), simulator=simulator, is_simulator=True)
    space = simulator.observation_space
    groups = [*space.spaces] if suite != _MANI_SKILL and isinstance(space, spaces.Dict) else []
    if len(groups) > 1 and (actor := next((x for x in ("policy", "actor") if x in groups), None)):
        return adapted._replace(actor_obs=(actor,), critic_obs=("critic" if "critic" in groups else actor,))
    return adapted


def _layers(env: Any) -> list[Any]:
    """`env`, and what it wraps. An env that merely holds another is the last."""
    layers = [env]
    while getattr(env, "unwrapped", env) is not env:
        inner = (x for name in _INNER if hasattr(x := getattr(env, "__dict__", {}).get(name), "step"))
        if (env := next(inner, None)) is None or any(env is x for x in layers):
            break
        layers.append(env)
    return layers


def _is(env: Any, package: str, *names: str) -> bool:
    return any(cls.__name__ in names and cls.__module__.partition(".")[0] == package for cls in type(env).__mro__)


def _gives_numpy(layer: Any) -> bool:
    """Whether this is one of ManiSkill's wrappers that turn the simulator into an ordinary NumPy env."""
    return _is(layer, "mani_skill", "CPUGymWrapper", "ManiSkillSB3VectorEnv")


def _check_wrappers(wrappers: list[Any], suite: str) -> None:
    for place, wrapper in enumerate(wrappers):
        name, outer, inner = type(wrapper).__name__, wrappers[:place], wrappers[place + 1 :]
        is_overruled = name == "TimeLimit" and any(_is(x, "mani_skill", "TimeLimitWrapper") for x in outer)
        is_reset_inside = suite == _ISAAC_LAB or any(vars(x).get("auto_reset") for x in inner)
        if type(wrapper).__module__.startswith("gymnasium.wrappers") and name not in _FOR_ANY_BATCH:
            fault = None if is_overruled else "is not written for batches of tensors"
        elif not (isinstance(wrapper, gymnasium.Wrapper | VectorEnv) or _is(wrapper, "mjlab", "ManagerBasedRlEnv")):
            fault = "is for another library's trainer"
        elif is_reset_inside and not keeps_observations(wrapper):
            fault = "may change observations, and would miss the final one of each episode"
        else:
            fault = None
        if fault:
            raise EnvError(f"The wrapper {name} {fault}. Pass the {suite} env without it.")
