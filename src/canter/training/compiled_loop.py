"""Training on a JAX env: many iterations of collecting and updating in one compiled call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.jax_env import BatchState, JaxEnv, JaxEnvBatch, key_from, seed_words
from canter.steps import Seen, Spec, Steps
from canter.training.acting import Behaviour, Memory
from canter.training.checkpoint import Tensors, from_tensors, to_tensors
from canter.training.compiling import jit_for
from canter.training.episodes import EpisodeLog, Finished
from canter.training.faults import KINDS, fault, not_finite
from canter.training.learner import Learner, LearnerState, Report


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
        memory, action, extras = behaviour.act(memory, seen)
        after, (obs, reward, terminated, truncated, final_obs) = envs.step(before, spec.decode_action(action))
        next_obs = spec.encode_observation(final_obs)
        steps = Steps(seen.obs, action, reward, terminated, truncated, next_obs, seen.first, extras)
        seen = Seen(spec.encode_observation(obs), steps.ended, jnp.where(steps.ended, 0, reward))
        playing = Playing(after, seen, jnp.where(steps.ended, 0, returns + reward))
        return (memory, playing), (steps, (returns + reward, before.elapsed + 1))

    (memory, playing), (steps, totals) = jax.lax.scan(step, (memory, playing), length=n_steps)
    return memory, playing, steps, totals


class _Progress(NamedTuple):
    done: jax.Array
    finished: Finished
    report: Report
    faults: jax.Array


class CompiledLoop:
    """`saved` holds the envs' state from a checkpoint; without it they start afresh."""

    def __init__(self, learner: Learner, env: JaxEnv, episodes: EpisodeLog, seed: int, saved: Tensors) -> None:
        self._learner, self._episodes, self._seed = learner, episodes, seed
        self._envs = JaxEnvBatch(env, learner.algorithm.n_envs)
        self._start = jit_for(learner.device, lambda words: start_playing(self._envs, learner.spec, key_from(words)))
        self._playing: Playing | None = None
        shapes = self._start.eval_shape(seed_words(0))
        if saved:
            self._playing = from_tensors(shapes, saved, "envs", learner.device)
        self.program = jit_for(learner.device, self._iterate, donate_argnums=(1, 2)).trace(
            learner.hyper, jax.tree.leaves(learner.shapes), shapes, np.int32(0)
        )

    @functools.cached_property
    def _run(self) -> Any:
        return self.program.lower().compile()

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        learner = self._learner
        if self._playing is None:
            self._playing = self._start(seed_words(self._seed, 2, learner.iterations))
        learner.leaves, self._playing, progress = self._run(
            learner.hyper, learner.leaves, self._playing, np.int32(n_iterations)
        )
        progress.finished.move_to(self._episodes)
        learner.record(int(progress.done), progress.report)
        if (faults := np.asarray(progress.faults)).any():
            self.restart_episodes()
            time, kind, env = np.argwhere(faults)[0].tolist()
            steps_before = learner.num_timesteps + time * self._envs.n_envs
            raise fault(KINDS[kind], env, steps_before + (self._envs.n_envs if kind else 0))

    def restart_episodes(self) -> None:
        self._playing = None

    def tensors(self) -> Tensors:
        return to_tensors(self._playing, "envs")

    def close(self) -> None:
        """It holds nothing to release."""

    def _iterate(
        self, hyper: jax.Array, leaves: list[jax.Array], playing: Playing, n_iterations: jax.Array
    ) -> tuple[list[jax.Array], Playing, _Progress]:
        """The count is an argument, so that where the calls break changes neither the program nor its result."""
        learner, n_steps = self._learner, self._learner.data.n_steps

        def iteration(carry: tuple[LearnerState, Playing, _Progress]) -> tuple[LearnerState, Playing, _Progress]:
            state, playing, progress = carry
            behaviour = learner.behaviour(hyper, state)
            memory, playing, steps, totals = collect(
                self._envs, learner.spec, behaviour, state.memory, playing, n_steps
            )
            parts = (steps.obs, steps.action, steps.reward, steps.next_obs)
            faults = jnp.stack([not_finite(part, steps.reward) for part in parts], axis=1)

            def learn(_: Any, carry: tuple[LearnerState, _Progress]) -> tuple[LearnerState, _Progress]:
                state, report = learner.learn(hyper, carry[0], steps)
                return state, _Progress(progress.done + 1, carry[1].finished.add(steps.ended, *totals), report, faults)

            # A loop of one turn or none: unlike `lax.cond`, it leaves replay in place.
            start = (state._replace(memory=memory), progress._replace(faults=faults))
            state, progress = jax.lax.fori_loop(0, jnp.where(faults.any(), 0, 1), learn, start)
            return state, playing, progress

        def goes_on(carry: tuple[LearnerState, Playing, _Progress]) -> jax.Array:
            progress = carry[2]
            return (progress.done < n_iterations) & ~progress.faults.any() & jnp.isfinite(progress.report.metrics).all()

        no_faults = jnp.zeros((n_steps, len(KINDS), self._envs.n_envs), bool)
        start = (
            learner.unflatten(leaves),
            playing,
            _Progress(jnp.int32(0), Finished.none(), Report.empty(), no_faults),
        )
        state, playing, progress = jax.lax.while_loop(goes_on, iteration, start)
        return jax.tree.leaves(state), playing, progress
