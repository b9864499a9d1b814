"""QMIX (arXiv:1803.11485), and VDN (arXiv:1706.05296) as its simplest mixer."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.multi_agent.discounts import gamma_for
from canter.algorithms.multi_agent.sided import Sided
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.critics import CriticLoss, fit_critic, squared_errors
from canter.algorithms.parts.exploration import EpsilonGreedy, epsilon_greedy
from canter.algorithms.parts.optimize import Trained, polyak
from canter.arrays import pick
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import Schedule, falling
from canter.networks.agents import ActionLayout, AgentEncoder, StateEncoder, remember
from canter.networks.layers import MLP, Architecture, activate
from canter.networks.recurrent import LSTM, Memory
from canter.primitives.estimators import compute_td_lambda
from canter.steps import Seen, Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import ACTIVE, ALIVE, Team


class Recall(NamedTuple):
    """What each agent remembers, `[..., agent, ...]`. `action` is its last, or -1."""

    memory: Memory
    action: jax.Array


@stored_as("encoder", "torso", "lstm", "head")
class AgentQ(eqx.Module):
    """One recurrent network for all agents. Its head sees the features beside the memory."""

    encoder: AgentEncoder
    torso: MLP
    lstm: LSTM
    head: MLP

    def __init__(self, key: jax.Array, team: Team, architecture: Architecture, size: int) -> None:
        keys = jax.random.split(key, 3)
        n_actions = ActionLayout(team).n_logits
        *hidden, width = architecture.hidden_sizes or (size,)
        self.encoder = AgentEncoder(keys[0], team, architecture)
        inner = architecture._replace(hidden_sizes=tuple(hidden))
        self.torso = MLP(keys[0], self.encoder.size + n_actions, width, inner)
        self.lstm = LSTM(keys[1], width, size)
        self.head = MLP(keys[2], width + size, n_actions, architecture._replace(hidden_sizes=()))

    def __call__(self, memory: Memory, obs: Tree, last: jax.Array, first: jax.Array) -> tuple[jax.Array, Memory]:
        """Values `[time, batch, agent, action]`, and the memory after each step. `first` is `[time, batch, agent]`."""
        last = jax.nn.one_hot(jnp.where(first, -1, last), len(self.head.layers[-1].bias), dtype=jnp.float32)
        features = activate(self.torso.activation, self.torso(jnp.concatenate([self.encoder(obs), last], axis=-1)))
        after = remember(self.lstm, memory, features, first)
        return self.head(jnp.concatenate([features, after.hidden], axis=-1)), after

    def step(self, memory: Memory, obs: Tree, last: jax.Array, first: jax.Array) -> tuple[jax.Array, Memory]:
        """The same for one step, with any leading axes."""
        return jax.tree.map(lambda x: x[0], self(memory, *jax.tree.map(lambda x: x[None], (obs, last, first))))

    def burnt_in(self, steps: Steps) -> Memory:
        """This network's own memory after `steps`, `[time, batch]`, from that which was stored at the first."""
        stored, last = steps.extras
        _, after = self(Memory(*(x[0] for x in stored)), steps.obs, last, last < 0)
        return Memory(*(x[-1] for x in after))

    def legal(self, obs: Tree) -> jax.Array:
        return ActionLayout(self.encoder.team).legal(obs)[..., 0, :]


@stored_as("encoder", "hypernetwork")
class Mixer(eqx.Module):
    """Agents' values `[..., agent]` to the team's. The state gives its weights, which are never negative."""

    encoder: StateEncoder
    hypernetwork: MLP

    def __init__(self, key: jax.Array, team: Team, architecture: Architecture, size: int) -> None:
        self.encoder = StateEncoder(key, team, architecture)
        self.hypernetwork = MLP(key, self.encoder.size, (len(team) + 2) * size + 1, architecture)

    def __call__(self, q: jax.Array, obs: Tree) -> jax.Array:
        made = self.hypernetwork(self.encoder(obs))
        layers = made[..., 1:].reshape(*q.shape[:-1], q.shape[-1] + 2, -1)
        hidden = jax.nn.elu((q[..., None] * jnp.abs(layers[..., 2:, :])).sum(axis=-2) + layers[..., 0, :])
        return (hidden * jnp.abs(layers[..., 1, :])).sum(axis=-1) + made[..., 0]


def _chosen(q: jax.Array, actions: jax.Array, present: jax.Array) -> jax.Array:
    """Each agent's value of its action, `[..., agent]`, and 0 for one that is not `present`."""
    return jnp.where(present != 0, pick(q, jnp.where(present != 0, actions, 0)), 0)


class TeamQ(NamedTuple):
    agents: AgentQ
    mixer: Mixer | None

    def total(self, q: jax.Array, actions: jax.Array, obs: Tree, present: str) -> jax.Array:
        chosen = _chosen(q, actions, obs[present])
        return chosen.sum(axis=-1) if self.mixer is None else self.mixer(chosen, obs)


class QmixState(NamedTuple):
    q: Trained[TeamQ]
    target: TeamQ
    epsilon: jax.Array

    @property
    def policy(self) -> EpsilonGreedy:
        return EpsilonGreedy(self.q.model.agents, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class QMIX(OffPolicy, Sided):
    """QMIX: cooperative multi-agent Q-learning, with a monotonic mixing network (arXiv:1803.11485).

    All of a team's agents share one recurrent Q-network, and each acts epsilon-greedily on its own observation. In
    training, a mixer combines their values into the team's, which learns the team's reward by double Q-learning, from
    TD(lambda) returns G:

        Q_team = mixer(Q_1(o_1, a_1), ..., Q_n(o_n, a_n); state), which never falls as any Q_i rises
        loss = mean((Q_team - G)^2)

    Args:
        gamma: The discount factor. `"auto"` is between 0.95 and 0.99, by the env's step limit.
        hidden_sizes: The widths of the layers before each agent's LSTM, and of the hypernetwork's hidden layers.
        mixer: How the agents' values are combined: `"qmix"` by a network whose non-negative weights a hypernetwork
            makes from the state, `"vdn"` by a sum (arXiv:1706.05296), or `"none"`, with which each agent learns the
            team's reward by itself (independent Q-learning).
        mixer_size: The width of the mixing network's hidden layer.
        layer_norm: Whether the hypernetwork has layer normalization, which bounds its outputs. Without it, values can
            diverge.
        lstm_hidden_size: The number of units in the agents' LSTM, which also sees each agent's last action.
        batch_size: The number of sequences that each update samples.
        n_steps: The length of those sequences, which is how far back gradients reach.
        burn_in: The number of steps before each sequence that only bring the stored LSTM state up to date, and have no
            loss.
        td_lambda: The lambda of the TD(lambda) targets along a sequence. 0 gives the paper's one-step targets.
    """

    action_kinds = ("discrete",)
    multi_agent = True
    usual_steps = 1_000_000

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_obs: bool = True
    normalize_reward: bool = True
    mixer: Literal["qmix", "vdn", "none"] = "qmix"
    mixer_size: Count = 16
    layer_norm: bool = True
    lstm_hidden_size: Count = 64
    hidden_sizes: Sizes = (64, 64)
    learning_rate: NonNegative = falling(3e-3)
    n_envs: Count = 16
    train_freq: Count = 4
    buffer_size: LargeCount = 100_000
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 16
    n_steps: Count = 10
    burn_in: CountOrZero = 5
    td_lambda: Fraction = 0.6
    tau: PositiveFraction = 0.05
    max_grad_norm: Positive | None = 10.0
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    exploration_fraction: PositiveFraction = 0.3

    def sized_for(self, spec: Spec) -> Self:
        return replace(super().sized_for(spec), gamma=gamma_for(spec) if self.gamma == "auto" else self.gamma)

    def data(self) -> Replay:
        return replace(super().data(), window=self.burn_in + self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> QmixState:
        assert spec.team
        agent_key, mixer_key = jax.random.split(key)
        layers = self.architecture._replace(layer_norm=self.layer_norm)
        mixer = Mixer(mixer_key, spec.team, layers, self.mixer_size) if self.mixer == "qmix" else None
        q = TeamQ(AgentQ(agent_key, spec.team, self.architecture, self.lstm_hidden_size), mixer)
        return QmixState(self.trained(q), q, jnp.ones((), jnp.float32))

    def initial_carry(self, spec: Spec, n_envs: int) -> Recall:
        assert spec.team
        blank = jnp.zeros((n_envs, len(spec.team), self.lstm_hidden_size), jnp.float32)
        return Recall(Memory(blank, blank), jnp.full(blank.shape[:2], -1, jnp.int32))

    def act(self, policy: EpsilonGreedy, carry: Recall, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        before = carry._replace(action=jnp.where(seen.first[:, None], -1, carry.action))
        q, memory = policy.q.step(before.memory, seen.obs, before.action, before.action < 0)
        action = epsilon_greedy(q, policy.q.legal(seen.obs), policy.epsilon, None if deterministic else key)
        # An agent that is away has no last action, and so comes back with a clear memory.
        recall = Recall(memory, jnp.where(seen.obs[ACTIVE] != 0, action, -1))
        return (action, jnp.zeros((len(action), 0), jnp.float32)), recall, before

    def update(self, state: QmixState, batch: Batch, key: jax.Array) -> tuple[QmixState, Feedback, Metrics]:
        lead_in = jax.tree.map(lambda x: x[: self.burn_in], batch.steps)
        steps = jax.tree.map(lambda x: x[self.burn_in :], batch.steps)
        last = steps.extras.action
        actions = jnp.where(steps.obs[ACTIVE] != 0, steps.action[0], -1)
        stored = Memory(*(x[0] for x in steps.extras.memory))

        def values(agents: AgentQ) -> tuple[jax.Array, jax.Array]:
            start = jax.lax.stop_gradient(agents).burnt_in(lead_in) if self.burn_in else stored
            q, after = agents(start, steps.obs, last, last < 0)
            # A final observation is valued with the memory of the episode that it ends.
            return q, agents.step(jax.lax.stop_gradient(after), steps.next_obs, actions, actions < 0)[0]

        _, target_q = values(state.target.agents)

        def loss(model: TeamQ) -> CriticLoss:
            q, next_q = values(model.agents)
            best = jnp.where(model.agents.legal(steps.next_obs), next_q, -jnp.inf).argmax(axis=-1)
            if self.mixer == "none":
                own = _chosen(q, actions, steps.obs[ACTIVE])
                return self._independent_loss(own, _chosen(target_q, best, steps.next_obs[ALIVE]), steps, batch.weights)
            next_values = state.target.total(target_q, best, steps.next_obs, ALIVE)
            flags = steps.terminated, steps.truncated
            targets = compute_td_lambda(steps.reward, next_values, *flags, gamma=self.gamma, lam=self.td_lambda)
            total = model.total(q, actions, steps.obs, ACTIVE)
            return CriticLoss(total, squared_errors(total, targets, batch.weights))

        q, feedback, metrics, _ = fit_critic(state.q, loss, self.learning_rate, self.max_grad_norm)
        schedule = Schedule(self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction)
        epsilon = schedule.at(batch.progress)
        target = polyak(state.target, q.model, self.tau)
        return QmixState(q, target, epsilon), feedback, metrics | {"exploration_rate": epsilon}

    def _independent_loss(self, q: jax.Array, next_q: jax.Array, steps: Steps, weights: jax.Array | None) -> CriticLoss:
        """From values `[time, batch, agent]`. An agent's return ends where it leaves."""
        reward = jnp.broadcast_to(steps.reward[..., None], q.shape)
        terminated = steps.terminated[..., None] | (steps.next_obs[ALIVE] == 0)
        truncated = steps.truncated[..., None] | (steps.next_obs[ACTIVE] == 0)
        targets = compute_td_lambda(reward, next_q, terminated, truncated, gamma=self.gamma, lam=self.td_lambda)
        targets = jnp.where(steps.obs[ACTIVE] != 0, targets, 0)
        return CriticLoss(q, squared_errors(q.swapaxes(1, 2), targets.swapaxes(1, 2), weights))
