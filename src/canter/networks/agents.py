"""What each agent of a team sees and does, on a padded agent axis, and what a centralized critic sees."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.arrays import where_leading
from canter.networks.encoders import Encoder, make_encoder
from canter.networks.layers import Architecture
from canter.networks.recurrent import LSTM, Memory
from canter.primitives.distributions import CategoricalPolicy, GaussianPolicy
from canter.spaces import MASK
from canter.steps import Spec, Tree
from canter.stored import stored_as
from canter.team import AGENTS, ALIVE, STATE, Team, first_of

Pair = tuple[jax.Array, jax.Array]
_NO_ACTION = spaces.Discrete(1)


def _where(flags: Any, x: jax.Array) -> jax.Array:
    """`x` where its leading axes are flagged, and 0 elsewhere."""
    return where_leading(flags != 0, x, 0)


@stored_as("encoder")
class AgentEncoder(eqx.Module):
    """Joint observations to `[..., agent, size]`: each agent's own, and its one-hot id. All share the weights."""

    encoder: Encoder
    team: Team = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, team: Team, architecture: Architecture) -> None:
        self.encoder = make_encoder(key, Spec(team.agent_space, _NO_ACTION, max_one_hot=None), architecture)
        self.team = team
        self.size = self.encoder.size + len(team)

    def __call__(self, obs: Tree) -> jax.Array:
        rows = _where(obs[ALIVE], obs[AGENTS])
        if not self.team.filled.all():
            rows = jnp.where(jnp.broadcast_to(self.team.filled, rows.shape), rows, 0)
        ids = jnp.broadcast_to(jnp.eye(len(self.team), dtype=jnp.float32), (*obs[ALIVE].shape, len(self.team)))
        return jnp.concatenate([self.encoder(rows), ids], axis=-1)


@stored_as("encoder")
class StateEncoder(eqx.Module):
    """Joint observations to `[..., size]`: the global state, or else all agents' observations; and who is alive."""

    encoder: Encoder | AgentEncoder
    size: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, team: Team, architecture: Architecture) -> None:
        if team.state_space is None:
            self.encoder = AgentEncoder(key, team, architecture)
        else:
            self.encoder = make_encoder(key, Spec(team.state_space, _NO_ACTION, max_one_hot=None), architecture)
        self.size = self.encoder.size * (len(team) if team.state_space is None else 1) + len(team)

    def __call__(self, obs: Tree) -> jax.Array:
        alive = obs[ALIVE].astype(jnp.float32)
        features = self.encoder(obs if isinstance(self.encoder, AgentEncoder) else obs[STATE])
        return jnp.concatenate([features.reshape(*alive.shape[:-1], -1), alive], axis=-1)


def normalize_features(x: jax.Array) -> jax.Array:
    """Layer normalization of `[..., n]`, to `[..., n + 2]`. The next layer does the scaling and shifting.

    A 0 and a 1 go through it too. They show the mean and spread that it took away, which may be all that `x` said.
    """
    marks = jnp.broadcast_to(jnp.arange(2, dtype=x.dtype), (*x.shape[:-1], 2))
    return jax.nn.standardize(jnp.concatenate([x, marks], axis=-1))


def remember(lstm: LSTM, memory: Memory, features: jax.Array, fresh: jax.Array) -> Memory:
    """Each agent's memory after each step of `features`, `[time, ..., agent, size]`. A `fresh` step clears it first."""
    start = Memory(*(x.reshape(-1, x.shape[-1]) for x in memory))
    after = lstm(start, features.reshape(len(fresh), -1, features.shape[-1]), fresh.reshape(len(fresh), -1))
    return Memory(*(x.reshape(*fresh.shape, -1) for x in after))


class ActionLayout:
    """Where the entries of a joint action lie on the padded axes `[agent, choice, option]` and `[agent, real]`."""

    def __init__(self, team: Team) -> None:
        self.choices, self.reals = first_of([len(own) for own in team.choices]), first_of(team.n_reals)
        sizes = np.zeros(self.choices.shape, int)
        sizes[self.choices] = [n for own in team.choices for n in own]
        self.options = first_of(sizes)
        self.n_logits = self.options[0].size
        self.n_outputs = self.n_logits + self.reals.shape[1]

    def legal(self, obs: Tree) -> jax.Array:
        """`[..., agent, choice, option]`. A choice with no legal option, as at an episode's end, allows any."""
        legal = self.padded(obs[MASK], self.options) != 0
        fallback = self.options | (~self.choices[..., None] & (np.arange(self.options.shape[-1]) == 0))
        return jnp.where(legal.any(axis=-1, keepdims=True), legal, jnp.broadcast_to(fallback, legal.shape))

    @staticmethod
    def padded(joint: jax.Array, places: np.ndarray) -> jax.Array:
        blank = jnp.zeros(joint.shape[:-1] + places.shape, joint.dtype)
        return joint.reshape(blank.shape) if places.all() else blank.at[(..., *places.nonzero())].set(joint)

    @staticmethod
    def joint(padded: jax.Array, places: np.ndarray) -> jax.Array:
        if places.all():
            return padded.reshape(*padded.shape[:-2], places.size)
        return padded[(..., *places.nonzero())]


class TeamPolicy:
    """Independent distributions, from outputs `[..., agent, n_outputs]`. Actions are joint; the rest is `[..., agent]`.

    `log_std` is `[agent, real]`. Padding counts for nothing, and nor does the action of an agent that is not alive.
    """

    def __init__(self, layout: ActionLayout, outputs: jax.Array, log_std: jax.Array, obs: Tree) -> None:
        self._layout = layout
        self._alive = obs[ALIVE]
        leading = outputs.shape[:-2]
        logits, means = jnp.split(outputs, [layout.n_logits], axis=-1)
        self._choices = self._reals = None
        if layout.n_logits:
            self._choices = CategoricalPolicy(logits.reshape(leading + layout.options.shape), mask=layout.legal(obs))
        if layout.reals.size:
            # Each number is a Gaussian of its own, so that padding can be left out of the sum.
            self._reals = GaussianPolicy(means[..., None], jnp.broadcast_to(log_std, means.shape)[..., None])

    @property
    def probs(self) -> jax.Array:
        """The probability of each option of each agent's discrete actions, laid out as the joint mask is."""
        assert self._choices
        return self._choices.probs[(..., *self._layout.options.nonzero())]

    def mode(self) -> Pair:
        return self._joint(self._choices and self._choices.mode(), self._reals and self._reals.mode())

    def sample_and_log_prob(self, key: jax.Array) -> tuple[Pair, jax.Array]:
        keys = jax.random.split(key)
        action = self._joint(
            self._choices and self._choices.sample(keys[0]), self._reals and self._reals.sample(keys[1])
        )
        return action, self.log_prob(action)

    def log_prob(self, action: Pair) -> jax.Array:
        layout = self._layout
        choices, reals = (_where(self._alive, x) for x in map(layout.padded, action, (layout.choices, layout.reals)))
        return self._by_agent(
            self._choices and self._choices.log_prob(choices), self._reals and self._reals.log_prob(reals[..., None])
        )

    def entropy(self) -> jax.Array:
        return self._by_agent(self._choices and self._choices.entropy(), self._reals and self._reals.entropy())

    def _by_agent(self, of_choices: Any, of_reals: Any) -> jax.Array:
        total = jnp.zeros(self._alive.shape, jnp.float32)
        for part, places in ((of_choices, self._layout.choices), (of_reals, self._layout.reals)):
            if part is not None:
                total += jnp.where(jnp.broadcast_to(places, part.shape), part, 0).sum(axis=-1)
        return _where(self._alive, total)

    def _joint(self, choices: Any, reals: Any) -> Pair:
        layout = self._layout
        empty = (*self._alive.shape[:-1], 0)
        return (
            jnp.zeros(empty, jnp.int32) if choices is None else layout.joint(choices, layout.choices),
            jnp.zeros(empty, jnp.float32) if reals is None else layout.joint(reals[..., 0], layout.reals),
        )
