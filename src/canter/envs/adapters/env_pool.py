"""EnvPool's batches of C++ envs, behind the interface of `VecEnv`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.gymnasium_vector import GymnasiumVector
from canter.envs.returns import Recorded
from canter.errors import EnvError
from canter.spaces import leaves
from canter.steps import MASK, Tree


def adapt_pool(env: Any) -> Adapted | None:
    """Adapt an EnvPool, also one inside Gymnasium's vector wrappers."""
    kind = type(env.unwrapped if isinstance(env, VectorEnv) else env)
    if not (hasattr(kind, "all_env_ids") and hasattr(kind, "is_async")):
        return None
    pool = Pool(env)
    return Adapted(name_of(env), pool, is_copyable=pool.is_plain)


class Pool(GymnasiumVector):
    """Steps an EnvPool. Unless the pool is wrapped, finished envs are reset at once, and not on the next step.

    A pool cannot be seeded after it is made. So if it `is_plain`, meaning that its config describes it fully, a seeded
    reset makes a new pool.
    """

    def __init__(self, pool: Any) -> None:
        if not isinstance(pool, VectorEnv):
            raise EnvError("An EnvPool must come from envpool.make_gymnasium, in EnvPool 1.2.5 or later.")
        inner: Any = pool.unwrapped
        if inner.is_async:
            raise EnvError(
                f"The EnvPool is asynchronous: batch_size={inner.config['batch_size']} of num_envs={inner.num_envs}. "
                "Canter steps all envs together, so make it without batch_size."
            )
        if inner.config["max_num_players"] > 1:
            raise EnvError(f"The EnvPool has up to {inner.config['max_num_players']} players in an env, but needs one.")
        super().__init__(pool)
        if pool is inner:
            self.resetting = None
        self.is_plain = pool is inner and not vars(pool).keys() & {"step", "reset"}
        self._spec, self._is_copy = inner.spec, False
        self._has_lives = inner.config.get("episodic_life", False)
        self._is_scored = self._has_lives or inner.config.get("reward_clip", False)
        self._scores = np.zeros(self.n_envs)

    def __deepcopy__(self, memo: Any) -> "Pool":
        """A copy that makes a pool of its own at its first reset."""
        other = copy.copy(self)
        other.envs, other._is_copy = [], True
        return other

    def reset_all(self, seed: int | None = None) -> Tree:
        if self.is_plain and (seed is not None or self._is_copy):
            self._envs, self._is_copy = self._seeded(seed or 0), False
        self._scores = np.zeros(self.n_envs)
        return super().reset_all(None)

    def _seeded(self, seed: int) -> Any:
        """A new pool, seeded from both the original pool's seed and `seed`. Env i gets env 0's seed plus i."""
        config = self._spec.config
        own = np.random.SeedSequence([abs(x) for x in (config.seed, *config.env_seed)]).generate_state(1).item()
        config = config._replace(seed=(own + seed) % (2**31 - self.n_envs), env_seed=[])
        kind: Any = type(self._envs)
        return kind(type(self._spec)(config))

    def _recorded(self, info: Any, ended: np.ndarray, truncated: np.ndarray) -> Recorded:
        """Whole games' scores, from the unclipped reward and the game-over flag in an Atari pool's info."""
        if not self._is_scored:
            return super()._recorded(info, ended, truncated)
        rewards, game_over = (
            np.array(info[key] if isinstance(info, Mapping) else [own[key] for own in info])
            for key in ("reward", "terminated")
        )
        self._scores += rewards
        is_over = (game_over != 0) | truncated
        recorded = {i: float(self._scores[i]) if is_over[i] else None for i in ended.nonzero()[0].tolist()}
        self._scores[ended & is_over] = 0
        return recorded

    def _reset_some(self, ended: np.ndarray, obs: Tree) -> Tree:
        pool: Any = self._envs
        ids = np.flatnonzero(ended)
        # Either returns these envs' rows alone. `reset` would start a new game, where a step starts the next life.
        started, *_, info = pool.step(np.zeros_like(ids), ids) if self._has_lives else pool.reset(ids)
        obs, ids = self._own(obs), info["env_id"]
        for _, rows, values in leaves(self.observation_space, obs, started):
            rows[ids] = values
        by_id = dict(zip(ids.tolist(), self._mask_infos(info, len(ids)), strict=False))
        self.reset_infos = [by_id.get(index, {}) for index in range(self.n_envs)] if by_id else ()
        return obs

    def _mask_infos(self, info: Any, n_envs: int) -> Sequence[dict[str, Any]]:
        """EnvPool's board games have their own name for the mask."""
        renamed = {MASK: info["legal_action_mask"], **info} if "legal_action_mask" in info else info
        return super()._mask_infos(renamed, n_envs)
