"""How a run with a teacher learns: each rollout's actions are replaced by the teacher's before the update."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, merge_leading_axes
from canter.arrays import where_leading
from canter.envs.jax_env import key_from, seed_words
from canter.steps import Seen, Spec, Steps, Tree
from canter.stored import stored_as
from canter.training.acting import Behaviour, Memory
from canter.training.checkpoint.origin import Origin
from canter.training.normalization import Scaling
from canter.training.replay.dataset import DatasetArrays
from canter.training.rule import LearningRule
from canter.training.state import LearnerState, Report
from canter.training.teaching.teacher import Teacher
from canter.training.teaching.translation import Translation
from canter.training.warm_start.rule import WarmRule


@stored_as("policy", "scaling")
class Labeller(eqx.Module):
    """The teacher's deterministic actions for a batch of the student's raw observations, as the student scales them."""

    policy: Any
    scaling: Scaling
    algorithm: Algorithm = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)
    translation: Translation = eqx.field(static=True)

    def __call__(self, obs: Tree) -> Tree:
        n, algorithm = len(jax.tree.leaves(obs)[0]), self.algorithm.at(1.0)
        memory = Memory(seed_words(0), algorithm.initial_carry(self.spec, n))
        seen = Seen(self.translation.observation(obs), jnp.ones(n, bool), jnp.zeros(n, jnp.float32))
        _, action, _ = Behaviour(algorithm, self.policy, self.scaling).act(memory, seen, deterministic=True)
        return self.translation.action(action)


class Guided(NamedTuple):
    """Acts as a `Behaviour` does, but the teacher takes each step with the chance `teacher_share`."""

    student: Behaviour
    teacher: Labeller

    @property
    def algorithm(self) -> Any:
        return self.student.algorithm

    def act(self, memory: Memory, seen: Seen) -> tuple[Memory, Tree, Tree]:
        key, coin_key = jax.random.split(key_from(memory.key))
        memory, action, extras = self.student.act(memory._replace(key=jax.random.key_data(key)), seen)
        leads = jax.random.uniform(coin_key, seen.first.shape, jnp.float32) < self.algorithm.teacher_share
        return memory, jax.tree.map(lambda x, y: where_leading(leads, x, y), self.teacher(seen.obs), action), extras


class TaughtRule(LearningRule):
    """The learning rule of a student, whose steps a teacher labels.

    The first state has room for the teacher, which `with_teacher` fills. As constants, it would slow compiling.
    """

    def __init__(self, teacher: Teacher, algorithm: Any, spec: Spec, *others: Any) -> None:
        self._arrays, self._is_guided = teacher.arrays, algorithm.teacher_share is not None
        translation = teacher.translation_for(algorithm, spec)
        self._labeller = Labeller(*teacher.shapes, teacher.algorithm, teacher.spec, translation)
        super().__init__(algorithm, spec, *others)

    def with_teacher(self, agent: Any, scaling: Scaling) -> tuple[Any, Scaling]:
        return agent._replace(teacher=jax.tree.unflatten(jax.tree.structure(self._labeller), self._arrays)), scaling

    def behaviour(self, hyper: jax.Array, state: LearnerState, collecting: bool = True) -> Any:
        student = super().behaviour(hyper, state, collecting)
        return Guided(student, state.learning.agent.teacher) if collecting and self._is_guided else student

    def learn(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays | None, steps: Steps
    ) -> tuple[LearnerState, Report]:
        labels = state.learning.agent.teacher(merge_leading_axes(steps.obs))
        labels = jax.tree.map(lambda label, taken: label.reshape(taken.shape), labels, steps.action)
        return super().learn(hyper, state, dataset, steps._replace(action=labels))

    def _initial_state(self, hyper: jax.Array, words: jax.Array) -> LearnerState:
        state = super()._initial_state(hyper, words)
        room = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._labeller)
        return state.with_learning(agent=state.learning.agent._replace(teacher=room))


class WarmTaughtRule(TaughtRule, WarmRule):
    """For a student with `init_from`."""


def taught_rule(teacher: Teacher, origin: Origin | None, *given: Any) -> TaughtRule:
    """`given` are the arguments of a `LearningRule`."""
    return WarmTaughtRule(teacher, *given, origin.tanh_mean) if origin else TaughtRule(teacher, *given)
