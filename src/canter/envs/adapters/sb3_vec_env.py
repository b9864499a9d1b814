"""Stable-Baselines3's vector envs, behind the interface of `VecEnv`. The library itself is never imported."""

import contextlib
import copy
import functools
import multiprocessing.connection
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.gymnasium_env import batched
from canter.envs.adapters.gymnasium_vector import GymnasiumVector
from canter.envs.atari import end_game
from canter.envs.members import is_sb3, on_members
from canter.envs.returns import Recorded, is_recorder, return_in
from canter.envs.seeding import seed_globals
from canter.envs.values import BadValue, as_flag, as_flags, as_leaf, as_reward
from canter.envs.vec_env import CLOSE_SECONDS, VecEnv, env_failure, has_masker
from canter.envs.wrappers import is_monitor, keeps_rewards, layers
from canter.errors import EnvError
from canter.spaces import map_space, without_text
from canter.steps import Tree

_KEEP_REWARDS = ("VecMonitor", "VecFrameStack", "VecTransposeImage", "VecCheckNan", "VecVideoRecorder")
_FINAL_OBS, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


def adapt_sb3(envs: Any) -> Adapted | None:
    if not is_sb3(envs):
        return None
    if any(is_sb3(layer, "VecNormalize") for layer in _layers(envs)):
        raise _refusal("VecNormalize")
    if is_sb3(envs, "DummyVecEnv") and type(envs).__name__ == "DummyVecEnv":
        return batched(VecEnv(envs.envs))
    base = envs.unwrapped
    if is_sb3(base, "SubprocVecEnv") and (found := next(filter(None, on_members(base, _normalizer_in)), None)):
        raise _refusal(found)
    forks = any(type(process).__name__ == "ForkProcess" for process in _processes(base))
    return Adapted((on_members(base, name_of) or [name_of(base)])[0], Sb3Envs(envs), forks=forks)


class Sb3Envs(GymnasiumVector):
    """Steps a Stable-Baselines3 vector env, and reads returns from its monitors."""

    def __init__(self, envs: Any) -> None:
        view: Any = _AsGymnasium(envs)
        super().__init__(view)
        self._view, self._base = view, envs.unwrapped
        self.envs = [self._base, *getattr(self._base, "envs", ())]
        # Where nothing changes the rewards or the ends, Canter's own sums are the true returns, and more exact.
        chain = [type(layer).__name__ for layer in _layers(envs)][:-1]
        keeps = all(name in _KEEP_REWARDS for name in chain)
        recorders = on_members(self._base, _wrappers_round_recorder)
        self._members_record = bool(recorders) and None not in recorders
        self._uses_records = not keeps or not recorders or any(recorders)

    def close(self) -> None:
        if getattr(self._base, "waiting", False):  # Or it would wait for ever for a step that was interrupted.
            self._end_workers()
        self._view.close()

    def _recorded(self, info: Any, ended: np.ndarray, truncated: np.ndarray) -> Recorded:
        recorded: dict[int, float | None] = {}
        for index in ended.nonzero()[0].tolist() if self._uses_records else ():
            # A VecMonitor overwrites a member's record with the sum of what it saw: one life's clipped rewards.
            total = self._view.member_returns[index]
            if total is None and not self._members_record:
                total = return_in(info[index]["final_info"])
            if total is not None or (self._members_record and not truncated[index] and self._goes_on(index)):
                recorded[index] = total
        return recorded

    def _goes_on(self, index: int) -> bool:
        """Whether the member's recorder is still in its episode, though the member has been reset."""
        return bool(on_members(self._base, _steps_on_record)[index])

    def _failure(self, doing: str, error: Exception) -> EnvError:
        if isinstance(error, EnvError):
            return EnvError(str(error))
        batch, processes = f"batch {type(self._base).__name__}", _processes(self._base)
        if not (processes and isinstance(error, EOFError | ConnectionError)):
            return env_failure(batch, doing, error)
        sentinels = [process.sentinel for process in processes]
        ended = multiprocessing.connection.wait(sentinels, CLOSE_SECONDS)
        failed = ", ".join(str(index) for index, sentinel in enumerate(sentinels) if sentinel in ended)
        self._end_workers()  # It cannot go on with a worker gone, and the others must not outlive the error.
        return EnvError(f"Env {failed or batch} failed in {doing}: its process ended, and printed any error above.")

    def _end_workers(self) -> None:
        for process in _processes(self._base):
            process.terminate()
            process.join()
        self._base.closed = True


class _AsGymnasium:
    """A Stable-Baselines3 vector env with the interface of a Gymnasium one that resets in the same step."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, envs: Any) -> None:
        self._envs, self._base, self.num_envs, self.close = envs, envs.unwrapped, envs.num_envs, envs.close
        self.single_observation_space, self.single_action_space = envs.observation_space, envs.action_space
        self.unwrapped = self
        self.member_returns: list[float | None] = []
        if any(on_members(self._base, has_masker)):
            self.action_masks = functools.partial(envs.env_method, "action_masks")
        elif callable(own := getattr(envs, "action_masks", None)):
            self.action_masks = own

    def reset(self, seed: int | None = None) -> tuple[Tree, list[dict[str, Any]]]:
        on_members(self._base, end_game)
        if seed is not None:
            self._envs.seed(seed)
            for index in range(len(_processes(self._base))):
                self._base.set_attr("_seed_globals", functools.partial(seed_globals, seed + index), index)
                self._base.env_method("_seed_globals", indices=index)
        with self._watching():
            return self._envs.reset(), list(self._base.reset_infos)

    def step(self, actions: Tree) -> tuple[Any, ...]:
        with self._watching():
            obs, rewards, dones, given = self._envs.step(actions)
        ended, infos = as_flags("done", dones, self.num_envs), list(given)
        truncated = ended & as_flags(_TRUNCATED, [info.get(_TRUNCATED, False) for info in given], self.num_envs)
        for index in ended.nonzero()[0].tolist():
            if _FINAL_OBS not in given[index]:
                raise BadValue(f"its episode ended, but its info has no {_FINAL_OBS!r}.", index)
            final = {"final_obs": given[index][_FINAL_OBS], "final_info": given[index]}
            infos[index] = self._base.reset_infos[index] | final
        return obs, rewards, ended & ~truncated, truncated, infos

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Intercept the members' results before the wrappers change them, then restore the user's object."""
        step_wait, own = self._base.step_wait, vars(self._base)

        def noting_returns() -> Any:
            result = step_wait()
            self.member_returns = list(map(return_in, result[3]))
            return result

        changes: dict[str, Any] = {"step_wait": noting_returns}
        if is_sb3(self._base, "DummyVecEnv"):
            changes["envs"] = [_Checked(env, index) for index, env in enumerate(self._base.envs)]
        before = {name: own[name] for name in changes if name in own}
        own.update(changes)
        try:
            yield
        finally:
            del own["step_wait"]
            own.update(before)


class _Checked:
    """Checks and copies the values of a `DummyVecEnv`'s member.

    `DummyVecEnv` itself casts values without checking them, and lets a reset overwrite the final observation.
    """

    def __init__(self, env: Any, index: int) -> None:
        self._env, self._index = env, index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> tuple[Tree, Any]:
        with self._blamed("reset"):
            obs, info = self._env.reset(**arguments)
            return self._own(obs), info

    def step(self, action: Any) -> tuple[Any, ...]:
        with self._blamed("step"):
            obs, reward, terminated, truncated, info = self._env.step(action)
            flags = as_flag("terminated", terminated), as_flag("truncated", truncated)
            return self._own(obs), as_reward(reward), *flags, copy.deepcopy(info) if any(flags) else info

    def _own(self, obs: Tree) -> Tree:
        own = map_space(lambda leaf, x: as_leaf(leaf, x).copy(), without_text(self._env.observation_space), obs)
        return {**obs, **own} if isinstance(own, dict) else own

    @contextlib.contextmanager
    def _blamed(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise env_failure(self._index, doing, error) from error


def _layers(envs: Any) -> Iterator[Any]:
    while envs is not None:
        yield envs
        envs = vars(envs).get("venv")


def _processes(base: Any) -> list[Any]:
    return base.processes if is_sb3(base, "SubprocVecEnv") else []


def _recorders(env: Any) -> list[Any]:
    return [x for x in layers(env) if is_recorder(x)]


def _wrappers_round_recorder(env: Any) -> bool | None:
    """Whether any may change the rewards or ends that the innermost recorder sees; None if there is no recorder."""
    chain, recorders = list(layers(env)), _recorders(env)
    return not all(map(keeps_rewards, chain[: chain.index(recorders[-1])])) if recorders else None


def _steps_on_record(env: Any) -> int:
    recorder = _recorders(env)[-1]
    return len(recorder.rewards) if is_monitor(recorder) else recorder.episode_lengths


def _normalizer_in(env: Any) -> str | None:
    kinds = wrappers.NormalizeObservation | wrappers.NormalizeReward
    return next((type(x).__name__ for x in layers(env) if isinstance(x, kinds) and x.update_running_mean), None)


def _refusal(name: str) -> EnvError:
    return EnvError(
        f"{name} keeps statistics that evaluation, checkpoints and exports would lack. Remove it, and set "
        "normalize_obs=True and normalize_reward=True in the config, or the one of them that you need."
    )
