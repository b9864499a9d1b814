"""A rollout that is written on the device one step at a time, for envs that no compiled loop can step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.arrays import where_leading
from canter.envs.frame_stack import map_frames
from canter.envs.jax_checks import Flaw, checked_observation, first_flaw, without_legal_action
from canter.steps import Seen, Spec, Steps, Tree
from canter.training.episodes import add_rewards


class Playing(NamedTuple):
    """The envs in mid-episode. `lost` is what rounding has taken from `returns`, as in Kahan's summation."""

    seen: Seen
    returns: jax.Array
    lost: jax.Array
    lengths: jax.Array


class Row(NamedTuple):
    """One step, or `[time, env]` of them. `totals` are each episode's return, length and infos so far."""

    steps: Steps
    totals: tuple[Any, ...]
    flaw: Flaw | None


class Reader:
    """Turns what a simulator gave into what is learned from. `frames` has the spaces from before any frame stack."""

    def __init__(self, spec: Spec, frames: Spec, n_frames: int) -> None:
        self._spec, self._frames, self._n_frames = spec, frames, n_frames

    def start(self, obs: Tree) -> tuple[Playing, Flaw | None]:
        obs, flaw = self._checked(obs, True)
        zeros = jnp.zeros(len(jax.tree.leaves(obs)[0]), jnp.float32)
        return Playing(Seen(self._stacked(obs, None), zeros == 0, zeros), zeros, zeros, zeros.astype(jnp.int32)), flaw

    def step(self, playing: Playing, decision: tuple[Tree, Tree], outcome: tuple[Any, ...]) -> tuple[Playing, Row]:
        """`decision` is the action and the extras, and `outcome` the start of a `TensorStep`."""
        (action, extras), (obs, reward, terminated, truncated, final_obs, infos) = decision, outcome
        (obs, of_obs), (final_obs, of_final) = self._checked(obs, True), self._checked(final_obs, False)
        seen, ended = playing.seen, terminated | truncated
        next_obs = self._stacked(final_obs, seen.obs)
        steps = Steps(seen.obs, action, reward, terminated, truncated, next_obs, seen.first, extras)
        obs = jax.tree.map(functools.partial(where_leading, ended), self._stacked(obs, None), next_obs)
        returns, lost = add_rewards(playing.returns, playing.lost, reward)
        lengths = playing.lengths + 1
        reward, *kept = (jnp.where(ended, 0, x) for x in (reward, returns, lost, lengths))
        row = Row(steps, (returns, lengths, infos), first_flaw(of_final, of_obs))
        return Playing(Seen(obs, ended, reward), *kept), row

    def _checked(self, obs: Tree, is_acted_on: bool) -> tuple[Tree, Flaw | None]:
        def check(one: Tree) -> tuple[Tree, Flaw | None]:
            one, flaw = checked_observation(self._frames, one)
            return one, first_flaw(flaw, without_legal_action(self._frames, one) if is_acted_on else None)

        return jax.vmap(check)(obs)

    def _stacked(self, frame: Tree, earlier: Tree) -> Tree:
        """Encoded, after the `earlier` stack if there is one."""
        if self._n_frames == 1:
            return self._spec.encode_observation(frame)
        space = self._spec.observation_space
        repeated = map_frames(lambda _, x: jnp.repeat(x[:, None], self._n_frames, axis=1), space, frame)
        stack = self._spec.encode_observation(repeated)
        if earlier is None:
            return stack
        return map_frames(lambda _, x, old: jnp.concatenate([old[:, 1:], x[:, -1:]], axis=1), space, stack, earlier)


class Tape(NamedTuple):
    """A rollout on the device that is filled one step at a time.

    `time` is the row to write next. After the last it is 0 again.
    """

    rows: Row
    time: jax.Array

    @classmethod
    def blank(cls, like: Row, n_steps: int) -> "Tape":
        return cls(jax.tree.map(lambda x: jnp.zeros((n_steps, *x.shape), x.dtype), like), jnp.int32(0))

    def with_row(self, row: Row) -> "Tape":
        rows = jax.tree.map(lambda old, x: jax.lax.dynamic_update_index_in_dim(old, x, self.time, 0), self.rows, row)
        return Tape(rows, (self.time + 1) % len(rows.steps.reward))
