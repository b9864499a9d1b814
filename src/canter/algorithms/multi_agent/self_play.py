"""Self-play for turn-based, zero-sum games of two players: minimax Q(lambda), with one network for both seats."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from gymnasium import spaces

from canter.algorithms.base import Decision, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.multi_agent.league import League, Standings
from canter.algorithms.neural import OWN_ENCODER, Auto, NeuralAlgorithm
from canter.algorithms.parts.exploration import EpsilonGreedy, epsilon_greedy
from canter.algorithms.parts.minibatches import merge_leading_axes, minibatch_epochs
from canter.algorithms.parts.optimize import Trained, descend
from canter.arrays import pick
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.game import TURN, seen_entries
from canter.networks import QNetwork
from canter.primitives.estimators import compute_td_lambda
from canter.spaces import leaves
from canter.steps import Seen, Spec, Steps, Tree
from canter.stored import stored_as

_RATED_SHARE = 0.25
_SLIPS = 0.1  # The share of random moves between two networks, which would otherwise repeat one game.


@stored_as("opponent", "seat", "epsilon", "total")
class Match(NamedTuple):
    """Each env's game. The player has `seat` against `opponent`, one of the `Standings`, or both seats if that is -1.

    `epsilon`, `[env, 2]`, is each seat's share of random moves, and `total` is seat 0's return so far.
    """

    opponent: jax.Array
    seat: jax.Array
    epsilon: jax.Array
    total: jax.Array


@stored_as("q", "pool", "standings")
class SelfPlayState(NamedTuple):
    q: Trained[QNetwork]
    pool: tuple[QNetwork, ...]
    standings: Standings

    @property
    def policy(self) -> League:
        return League(self.q.model, self.pool, self.standings)


@dataclass(frozen=True, kw_only=True)
class SelfPlay(NeuralAlgorithm):
    """Self-play for turn-based, zero-sum games of two players, by minimax Q(lambda) with one network for both seats.

    The network learns the value of each move to the player who makes it, assuming that both play their best afterward.
    With Watkins's Q(lambda) returns G, in which the opponent minimizes:

        loss = mean((Q(s, a) - G)^2)

    That value does not depend on who made the moves, so the network also learns from random moves and from those of its
    earlier versions. A quarter of the games are played against those or against random play, and give it an Elo rating.

    Args:
        gamma: The discount factor, which applies at each move of either player.
        normalize_obs: Whether to standardize float observations by their running mean and standard deviation. `"auto"`
            does so unless the observation's bounds are all within ±1.
        frame_stack: Must stay 1, because a stack would mix the two players' observations.
        exploration_rate: The mean probability of a random move in a game against itself. Each game draws its own
            probability, so that some games are well played and some are random.
        pool_size: The number of earlier versions that are kept as opponents. Each adds a quarter of a forward pass to
            every step.

    Metrics:
        rating: The Elo rating that explains about the last 500 rated games. Random play is rated 0, and an earlier
            version keeps the rating that it had. It compares only the policies of one run.
        score_vs_random: The fraction of points won in recent games against random play, where a draw is half a point.
        score_vs_pool: The same against earlier versions. It stays near 0.5 once the policy has stopped improving.
    """

    name = "self_play"
    action_kinds = ("discrete",)
    plays_games = carries_only_noise = True
    episode_fields = ("standings",)  # A new run rates its own pool.
    usual_steps = 2_000_000

    gamma: Fraction = 0.98
    normalize_obs: bool | Auto = "auto"  # type: ignore[assignment]
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(2e-3)
    encoder: Annotated[Literal["auto", "flat"], OWN_ENCODER] = "flat"
    hidden_sizes: Sizes | Auto = (128, 128, 128)
    n_envs: Count = 64
    n_steps: Count = 32
    batch_size: Count = 128
    n_epochs: Count = 2
    q_lambda: Fraction = 0.7
    max_grad_norm: Positive | None = 10.0
    exploration_rate: Fraction = 0.4
    pool_size: CountOrZero = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame_stack > 1:
            raise InvalidHyperparameter("frame_stack would stack the two players' observations. Leave it out.")

    def sized_for(self, spec: Spec) -> Self:
        """A `normalize_obs` of "auto" leaves alone a board whose numbers all lie between -1 and 1."""
        sized = super().sized_for(spec)
        boxes = [leaf for (leaf,) in leaves(spec.observation_space) if isinstance(leaf, spaces.Box)]
        is_wide = any(box.low.min() < -1 or box.high.max() > 1 for box in boxes)
        return replace(sized, normalize_obs=bool(is_wide)) if self.normalize_obs == "auto" else sized

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> SelfPlayState:
        q = QNetwork(key, spec.reading(seen_entries(spec.observation_space)), self.architecture, dueling=True)
        return SelfPlayState(self.trained(q), (q,) * self.pool_size, Standings.start(self.pool_size))

    def collecting_carry(self, spec: Spec, n_envs: int) -> Match:
        whole, real = jnp.zeros(n_envs, jnp.int32), jnp.zeros(n_envs, jnp.float32)
        return Match(whole - 1, whole, jnp.zeros((n_envs, 2), jnp.float32), real)

    def act(self, policy: League, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        q, legal = policy.q(seen.obs), policy.q.legal(seen.obs)
        if not isinstance(carry, Match):  # It is in use, and not collecting.
            return epsilon_greedy(q, legal, _SLIPS, None if deterministic else key), carry, ()
        match_key, move_key = jax.random.split(key)
        n_rated, turn = math.ceil(len(q) * _RATED_SHARE), seen.obs[TURN]
        fresh = self._new_matches(policy.standings, match_key, len(q), n_rated)
        going_on = carry._replace(total=carry.total + seen.reward)
        match = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(seen.first, new, old), fresh, going_on)
        mover = jnp.where(turn == match.seat, -1, match.opponent)[:n_rated, None]
        rated, obs = q[:n_rated], jax.tree.map(lambda x: x[:n_rated], seen.obs)
        for place, member in enumerate(policy.pool, start=1):
            rated = jnp.where(mover == place, member(obs), rated)
        q = jnp.concatenate([rated, q[n_rated:]])
        return epsilon_greedy(q, legal, pick(match.epsilon, turn)[:, None], move_key), match, match

    def _new_matches(self, standings: Standings, key: jax.Array, n_envs: int, n_rated: int) -> Match:
        """Against itself, each game draws one epsilon for both seats, so that some are sound and some wholly wild."""
        rated, who, side, spread = jax.random.uniform(key, (4, n_envs), jnp.float32)
        is_rated = (jnp.arange(n_envs) < n_rated) & (rated < _RATED_SHARE * n_envs / n_rated)
        opponent = jnp.where(is_rated, (who * standings.n_opponents.astype(jnp.float32)).astype(jnp.int32), -1)
        seat = (side < 0.5).astype(jnp.int32)
        exploring = spread[:, None] ** (1 / jnp.maximum(self.exploration_rate, 1e-9) - 1)
        against_random = jax.nn.one_hot(1 - seat, 2, dtype=jnp.float32)
        epsilon = jnp.where(is_rated[:, None], jnp.where(opponent[:, None] == 0, against_random, _SLIPS), exploring)
        return Match(opponent, seat, epsilon, jnp.zeros(n_envs, jnp.float32))

    def action_probabilities(self, policy: League, obs: Tree) -> jax.Array:
        return EpsilonGreedy(policy.q, jnp.float32(_SLIPS)).probabilities(obs)

    def state_values(self, state: SelfPlayState, obs: Tree) -> jax.Array:
        return state.q.model.best_value(obs)

    def action_values(self, state: SelfPlayState, obs: Tree, action: Tree) -> jax.Array:
        return state.q.model(obs)

    def relabel(self, steps: Steps, key: jax.Array) -> Steps:
        """Each `total` takes in its own step's reward here, before that is scaled. Rounding must not decide a draw."""
        total = steps.extras.total + steps.reward
        total = jnp.where(jnp.abs(total) > 1e-5 * jnp.abs(steps.reward).max(), total, 0)
        return steps._replace(extras=steps.extras._replace(total=total))

    def targets(self, q: QNetwork, steps: Steps) -> jax.Array:
        """Watkins's Q(lambda) on seat 0's return, which seat 1 minimizes. A trace stops before a worse move."""
        values, legal = q(steps.next_obs), q.legal(steps.next_obs)
        values = values if legal is None else jnp.where(legal, values, -jnp.inf)
        strays = values.argmax(axis=-1) != jnp.roll(steps.action, -1, axis=0)
        best = _sign(steps.next_obs[TURN]) * values.max(axis=-1)
        returns = compute_td_lambda(
            steps.reward, best, steps.terminated, steps.truncated | strays, gamma=self.gamma, lam=self.q_lambda
        )
        return _sign(steps.obs[TURN]) * returns

    def update(self, state: SelfPlayState, batch: Batch, key: jax.Array) -> tuple[SelfPlayState, Feedback, Metrics]:
        def fit(q: Trained[QNetwork], moves: Tree) -> tuple[Trained[QNetwork], Metrics]:
            def loss(model: QNetwork) -> tuple[jax.Array, jax.Array]:
                error = jnp.square(pick(model(moves[0]), moves[1]) - moves[2]).mean()
                return error, error

            q, grad_norm, error = descend(q, loss, self.learning_rate, self.max_grad_norm)
            return q, {"loss": error, "grad_norm": grad_norm}

        steps, match = batch.steps, batch.steps.extras
        moves = merge_leading_axes((steps.obs, steps.action, self.targets(state.q.model, steps)))
        q, metrics = minibatch_epochs(fit, state.q, moves, key, self.n_epochs, self.batch_size)
        points = (1 + _sign(match.seat) * jnp.sign(match.total)) / 2
        standings = state.standings.after(jnp.where(steps.ended, match.opponent, -1), points)
        league = League(q.model, state.pool, standings).after_update()
        return SelfPlayState(q, league.pool, league.standings), Feedback(), metrics | standings.metrics()


def _sign(seat: jax.Array) -> jax.Array:
    """What turns seat 0's return into that seat's."""
    return 1 - 2 * seat.astype(jnp.float32)
