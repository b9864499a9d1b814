"""Distillation of a teacher into a student that acts in the env: DAgger (arXiv:1011.0686)."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.minibatches import merge_leading_axes, minibatch_epochs, swap_leading_axes
from canter.algorithms.parts.optimize import Trained, descend
from canter.algorithms.parts.sequences import cut_sequences
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.networks.heads import ActionParameters, Actor, action_features, choose, initial_log_std
from canter.networks.layers import Activation
from canter.networks.recurrent import Memory, RecurrentActor, RecurrentNetwork
from canter.networks.sizes import width_for
from canter.steps import Seen, Spec, Tree

Student = Actor | RecurrentActor


class DistillState(NamedTuple):
    """The run puts its `teacher` here, so that checkpoints hold it. No update changes it."""

    student: Trained[Student]
    teacher: Any = None

    @property
    def policy(self) -> Student:
        return self.student.model


class Lessons(NamedTuple):
    """What the student saw, and what the teacher would have done there."""

    obs: Tree
    label: Tree
    first: jax.Array


@dataclass(frozen=True, kw_only=True)
class Distill(NeuralAlgorithm):
    """Policy distillation by DAgger: a student acts in the env, and imitates a teacher there (arXiv:1011.0686).

    The Trainer labels each state that the student reached with the teacher's deterministic action. The loss is the
    cross-entropy of discrete actions, plus half the squared error of continuous ones. Unlike DAgger, and as in rsl_rl,
    the student learns only from the latest rollout.

    Args:
        gamma: Not used by the loss, which has no rewards.
        teacher_obs: The entry of the Dict observation to show a teacher that knew it by another name, or as its
            env's whole observation.
        lstm_hidden_size: The number of units in the student's LSTM, or 0 for none. `"auto"` gives it an LSTM if
            `actor_obs` hides entries from it and there is no `frame_stack`.
        sequence_length: How many steps back a recurrent student's gradients reach, up to `n_steps`.
        log_std_init: The log of the standard deviation of the noise on continuous actions, scaled to [-1, 1]. It stays
            fixed.
        teacher_share: The fraction of steps in which the teacher's action is taken, which is DAgger's beta. `null` is
            none. The teacher's steps count in `mean_reward`.

    Metrics:
        loss: The student's imitation loss.
    """

    widths = (64, 64, 256)

    normalize_obs: bool = True
    learning_rate: NonNegative = falling(3e-3)
    hidden_sizes: Sizes | Auto = "auto"
    actor_obs: Entries | None = None
    teacher_obs: str | None = None
    activation: Activation | Auto = "auto"
    lstm_hidden_size: CountOrZero | Auto = "auto"
    n_envs: Count = 8
    n_steps: Count = 256
    sequence_length: Count = 32
    batch_size: Count = 128
    n_epochs: Count = 8
    log_std_init: float = -1.6
    teacher_share: Fraction | None = None
    max_grad_norm: Positive | None = 1.0

    def sized_for(self, spec: Spec) -> Self:
        """With "auto", a student has an LSTM if entries are hidden from it and no `frame_stack` gives it a history."""
        sized, own = super().sized_for(spec), self.roles(spec).actor
        size = width_for(own, self.widths) if own is not spec and self.frame_stack == 1 else 0
        return replace(sized, lstm_hidden_size=size) if self.lstm_hidden_size == "auto" else sized

    @property
    def _memory_size(self) -> int:
        return 0 if self.lstm_hidden_size == "auto" else self.lstm_hidden_size

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> DistillState:
        own, layers = self.roles(spec).actor, self.architecture._replace(orthogonal=True)
        if not self._memory_size:
            return DistillState(self.trained(Actor(key, own, layers, self.log_std_init)))
        network = RecurrentNetwork(key, own, spec.n_action_features, layers, self._memory_size, gain=0.01)
        return DistillState(self.trained(RecurrentActor(network, initial_log_std(spec, self.log_std_init))))

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        return Memory.blank(n_envs, self._memory_size) if self._memory_size else ()

    def act(self, policy: Student, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        """The extras are the memory before the step."""
        if isinstance(policy, Actor):
            return choose(policy(seen.obs), key, deterministic)[0], carry, carry
        outputs, memory = policy.network.step(carry, seen.obs, seen.first)
        return choose(policy.distribution(outputs, seen.obs), key, deterministic)[0], memory, carry

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def loss(self, student: Student, lessons: Lessons, memory: Tree) -> tuple[jax.Array, Metrics]:
        """The cross-entropy of each discrete action, plus half the squared error of each continuous one."""
        if isinstance(student, Actor):
            outputs = student.parameters(lessons.obs).outputs
        else:
            lessons = swap_leading_axes(lessons)
            outputs, _ = student.network(memory, lessons.obs, lessons.first)
        spec = student.network.encoder.spec
        # Both are the log-likelihood at a spread of 1, but for a constant.
        fit = ActionParameters(outputs, initial_log_std(spec, 0)).distribution(spec, lessons.obs)
        loss = -fit.log_prob(lessons.label).mean() - spec.action_size * math.log(math.tau) / 2
        error = jnp.square(action_features(spec, fit.mode()) - action_features(spec, lessons.label)).mean()
        return loss, {"loss": loss, "action_error": error}

    def update(self, state: DistillState, batch: Batch, key: jax.Array) -> tuple[DistillState, Feedback, Metrics]:
        steps = batch.steps
        lessons = Lessons(state.policy.network.encoder.spec.picked(steps.obs), steps.action, steps.first)
        if self._memory_size:
            length = min(self.sequence_length, self.n_steps)
            samples, size = cut_sequences(lessons, steps.extras, length), max(1, self.batch_size // length)
        else:
            samples, size = (merge_leading_axes(lessons), ()), self.batch_size

        def step(student: Trained[Student], minibatch: tuple[Lessons, Tree]) -> tuple[Trained[Student], Metrics]:
            student, grad_norm, metrics = descend(
                student, lambda model: self.loss(model, *minibatch), self.learning_rate, self.max_grad_norm
            )
            return student, metrics | {"grad_norm": grad_norm}

        student, metrics = minibatch_epochs(step, state.student, samples, key, self.n_epochs, size)
        return state._replace(student=student), Feedback(), metrics
