"""EnvPool's batches of C++ envs, behind the interface of `VecEnv`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.gymnasium_vector import GymnasiumVector
from canter.errors import EnvError
from canter.spaces import leaves
from canter.steps import MASK, Tree


def adapt_pool(env: Any) -> Adapted | None:
    """A pool of any flavour, and under any of Gymnasium's vector wrappers."""
    kind = type(env.unwrapped if isinstance(env, VectorEnv) else env)
    return Adapted(name_of(env), Pool(env)) if hasattr(kind, "all_env_ids") and hasattr(kind, "is_async") else None


class Pool(GymnasiumVector):
    """A pool would spend its next step on a reset. Unless it is wrapped, the envs that ended are reset at once."""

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

    def reset_all(self, seed: int | None = None) -> Tree:
        """A pool is seeded once and for all when it is made."""
        return super().reset_all(None)

    def _reset_some(self, ended: np.ndarray, obs: Tree) -> Tree:
        pool: Any = self._envs
        started, info = pool.reset(np.flatnonzero(ended))  # It returns these envs' rows alone.
        obs, ids = self._own(obs), info["env_id"]
        for _, rows, values in leaves(self.observation_space, obs, started):
            rows[ids] = values
        by_id = dict(zip(ids.tolist(), self._mask_infos(info, len(ids)), strict=False))
        self.reset_infos = [by_id.get(index, {}) for index in range(self.n_envs)] if by_id else ()
        return obs

    def _mask_infos(self, info: Mapping[str, Any], n_envs: int) -> Sequence[dict[str, Any]]:
        """EnvPool's board games have their own name for the mask."""
        renamed = {MASK: info["legal_action_mask"], **info} if "legal_action_mask" in info else info
        return super()._mask_infos(renamed, n_envs)
