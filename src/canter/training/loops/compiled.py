"""Training on a JAX env: many iterations of collecting and updating in one compiled call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.jax_env import BatchState, JaxEnv, JaxEnvBatch, key_from, seed_words
from canter.networks.batch_axis import split_along, unsplit
from canter.runs.tensor_file import Tensors
from canter.steps import Seen, Spec, Steps
from canter.stored import stored_as
from canter.training.acting import Behaviour, Memory
from canter.training.backend import jit_for
from canter.training.checkpoint.tensors import from_tensors
from canter.training.episodes import EpisodeLog, Finished
from canter.training.faults import KINDS, fault, not_finite
from canter.training.learner import Learner
from canter.training.loops.on_device import DeviceLoop
from canter.training.state import LearnerState, Report


@stored_as("envs", "seen", "returns")
class Playing(NamedTuple):
    """The envs in mid-episode."""

    envs: BatchState
    seen: Seen
    returns: jax.Array


def start_playing(envs: JaxEnvBatch, spec: Spec, key: jax.Array) -> Playing:
    state, obs = envs.reset(key)
    zeros = jnp.zeros(envs.n_envs, jnp.float32)
    return Playing(state, Seen(spec.encode_observation(obs), jnp.ones(envs.n_envs, bool), zeros), zeros)


def collect(
    envs: JaxEnvBatch, spec: Spec, behaviour: Behaviour, memory: Memory, playing: Playing, n_steps: int
) -> tuple[Memory, Playing, Steps, tuple[jax.Array, jax.Array]]:
    """Also returns each episode's return and length so far, `[time, env]`."""

    def step(carry: tuple[Memory, Playing], _: None) -> tuple[tuple[Memory, Playing], Any]:
        memory, (before, seen, returns) = carry
        state, elapsed, seen, returns = split_along((before.envs, before.elapsed, seen, returns), 0)
        before = before._replace(envs=state, elapsed=elapsed)
        memory, action, extras = behaviour.act(memory, seen)
        after, (obs, reward, terminated, truncated, final_obs) = envs.step(before, spec.decode_action(action))
        next_obs = spec.encode_observation(final_obs)
        steps = Steps(seen.obs, action, reward, terminated, truncated, next_obs, seen.first, extras)
        seen = Seen(spec.encode_observation(obs), steps.ended, jnp.where(steps.ended, 0, reward))
        playing = Playing(after, seen, jnp.where(steps.ended, 0, returns + reward))
        return (memory, playing), (steps, (returns + reward, before.elapsed + 1))

    (memory, playing), (steps, totals) = jax.lax.scan(step, (memory, playing), length=n_steps)
    return memory, playing, unsplit(steps), unsplit(totals)


class Iterations(NamedTuple):
    """What one compiled call has done. `faults` are its last rollout's, `[time, kind, env]`."""

    done: jax.Array
    finished: Finished
    report: Report
    faults: jax.Array

    @property
    def envs_are_sound(self) -> bool:
        return not np.asarray(self.faults).any()

    @property
    def is_sound(self) -> jax.Array:
        return ~self.faults.any() & jnp.isfinite(self.report.metrics).all()

    def report_to(self, learner: Learner, episodes: EpisodeLog) -> None:
        self.finished.move_to(episodes)
        learner.record(int(self.done), self.report)
        if (faults := np.asarray(self.faults)).any():
            (time, kind, env), n_envs = np.argwhere(faults)[0].tolist(), learner.algorithm.n_envs
            raise fault(KINDS[kind], env, learner.num_timesteps + (time + bool(kind)) * n_envs)


class CompiledLoop(DeviceLoop):
    """`saved` holds the envs' state from a checkpoint; without it they start afresh."""

    def __init__(self, learner: Learner, env: JaxEnv, episodes: EpisodeLog, seed: int, saved: Tensors) -> None:
        super().__init__(learner, episodes, seed)
        self._envs = JaxEnvBatch(env, learner.algorithm.n_envs)
        self._start = jit_for(learner.device, lambda words: start_playing(self._envs, learner.spec, key_from(words)))
        self.playing_shapes = self._start.eval_shape(seed_words(0))
        self._playing = self.start(seed, 0, saved) if saved else None

    def start(self, seed: int, iterations: int, saved: Tensors) -> Playing:
        if saved:
            return from_tensors(self.playing_shapes, saved, "envs", self.learner.device)
        return self._start(seed_words(seed, 2, iterations))

    def no_progress(self) -> Iterations:
        no_faults = jnp.zeros((self.learner.rule.data.n_steps, len(KINDS), self._envs.n_envs), bool)
        return Iterations(jnp.int32(0), Finished.none(), Report.empty(), no_faults)

    def turn(self, hyper: jax.Array, dataset: Any, before: jax.Array, carry: Any, guarded: bool) -> Any:
        """A rollout with a fault is never counted. If `guarded`, it is not learned from either."""
        (state, playing, progress), rule = carry, self.learner.rule
        memory, playing, steps, totals = collect(
            self._envs, rule.spec, rule.behaviour(hyper, state), state.memory, playing, rule.data.n_steps
        )
        parts = (steps.obs, steps.action, steps.reward, steps.next_obs)
        faults = jnp.stack([not_finite(part, steps.reward) for part in parts], axis=1)

        def learn(_: Any, carry: tuple[LearnerState, Iterations]) -> tuple[LearnerState, Iterations]:
            state, report = rule.learn(hyper, carry[0], dataset, steps)
            return state, Iterations(progress.done + 1, carry[1].finished.add(steps.ended, *totals), report, faults)

        start = (state._replace(memory=memory), progress._replace(faults=faults))
        if guarded:  # A loop of one turn or none: unlike `lax.cond`, it leaves replay in place.
            state, after = jax.lax.fori_loop(0, jnp.where(faults.any(), 0, 1), learn, start)
            return state, playing, after
        state, after = learn(0, start)
        return state, playing, jax.tree.map(functools.partial(jnp.where, faults.any()), start[1], after)
