"""Training on a JAX env: many iterations of collecting and updating in one compiled call."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.multi_agent.sided import lineup_of
from canter.envs.jax_batch import BatchState, JaxEnvBatch
from canter.envs.jax_checks import Flaw, raise_any, refusal
from canter.envs.jax_env import BatchedJaxEnv, JaxEnv, key_from, seed_words
from canter.envs.start_pool import steps_between_refills
from canter.envs.vec_env import say_when
from canter.networks.batch_axis import split_along, unsplit
from canter.runs.tensor_file import Tensors
from canter.steps import Seen, Spec, Steps
from canter.stored import stored_as
from canter.team import ACTIVE, REWARDS
from canter.training.acting import Behaviour, Memory
from canter.training.backend import jit_for
from canter.training.checkpoint.tensors import from_tensors
from canter.training.episodes import EpisodeLog, Finished, add_rewards
from canter.training.faults import KINDS, fault, not_finite
from canter.training.learner import Learner
from canter.training.loops.on_device import DeviceLoop
from canter.training.loops.stagger import first_limits
from canter.training.state import LearnerState, Report


@stored_as("envs", "seen", "returns", "lost", "own_returns")
class Playing(NamedTuple):
    """The envs in mid-episode. `lost` is what rounding has taken from `returns`, as in Kahan's summation.

    With several agents, `own_returns` has each one's and each team's, `[env, key]`.
    """

    envs: BatchState
    seen: Seen
    returns: jax.Array
    lost: jax.Array
    own_returns: jax.Array | None = None


def start_playing(envs: JaxEnvBatch, spec: Spec, key: jax.Array) -> tuple[Playing, Flaw | None]:
    state, obs, flaw = envs.reset(key)
    zeros = jnp.zeros(envs.n_envs, jnp.float32)
    return Playing(state, Seen(spec.encode_observation(obs), jnp.ones(envs.n_envs, bool), zeros), zeros, zeros), flaw


def collect(
    envs: JaxEnvBatch, spec: Spec, behaviour: Behaviour, memory: Memory, playing: Playing, n_steps: int
) -> tuple[Memory, Playing, Steps, tuple[Any, ...], Flaw | None]:
    """Collect one rollout from JAX envs.

    Also returns each episode's return, length and infos so far, and any flaw in the values, all `[time, env]`.
    """
    lineup = lineup_of(behaviour.algorithm, spec)

    def step(carry: tuple[Memory, Playing], _: None) -> tuple[tuple[Memory, Playing], Any]:
        memory, (before, *rest) = carry
        state = jax.tree.map(lambda x: split_along(x, 0) if x.shape[:1] == (envs.n_envs,) else x, before.envs)
        elapsed, seen, returns, lost, own = split_along((before.elapsed, *rest), 0)
        before = before._replace(envs=state, elapsed=elapsed)
        memory, action, extras = behaviour.act(memory, seen)
        after, outcome, flaw = envs.step(before, spec.decode_action(action))
        obs, reward, terminated, truncated, final_obs, infos = outcome
        next_obs = spec.encode_observation(final_obs)
        if lineup:
            reward, paid = lineup.pay(reward, seen.obs[ACTIVE], next_obs[REWARDS])
            infos = infos | dict(zip(lineup.keys, (own + paid).T, strict=True))
            own = jnp.where((terminated | truncated)[:, None], 0, own + paid)
        steps = Steps(seen.obs, action, reward, terminated, truncated, next_obs, seen.first, extras)
        seen = Seen(spec.encode_observation(obs), steps.ended, jnp.where(steps.ended, 0, reward))
        total, lost = add_rewards(returns, lost, reward)
        kept = (jnp.where(steps.ended, 0, x) for x in (total, lost))
        return (memory, Playing(after, seen, *kept)._replace(own_returns=own)), (
            steps,
            (total, before.elapsed + 1, infos),
            flaw,
        )

    def stretch(carry: tuple[Memory, Playing], _: None) -> tuple[tuple[Memory, Playing], Any]:
        memory, playing = carry
        return jax.lax.scan(step, (memory, playing._replace(envs=envs.refilled(playing.envs))), length=length)

    if playing.envs.pool is None:
        (memory, playing), outputs = jax.lax.scan(step, (memory, playing), length=n_steps)
    else:
        length = steps_between_refills(n_steps)
        (memory, playing), outputs = jax.lax.scan(stretch, (memory, playing), length=n_steps // length)
        outputs = jax.tree.map(lambda x: x.reshape(n_steps, *x.shape[2:]), outputs)
    steps, totals, flaws = unsplit(outputs)
    return memory, playing, steps, totals, flaws


class FirstFlaw(NamedTuple):
    """A rollout's first `Flaw`, and its place in `[time, env]`, flattened."""

    code: jax.Array
    value: jax.Array
    place: jax.Array

    @classmethod
    def of(cls, flaws: Flaw | None) -> "FirstFlaw":
        if flaws is None:
            return cls(jnp.int32(0), jnp.float32(0), jnp.int32(0))
        place = jnp.argmax(flaws.code.ravel() > 0).astype(jnp.int32)
        return cls(flaws.code.ravel()[place], flaws.value.ravel()[place], place)


class Iterations(NamedTuple):
    """What one compiled call has done. `faults`, `[time, kind, env]`, and `flaw` are its last rollout's."""

    done: jax.Array
    finished: Finished
    report: Report
    faults: jax.Array
    flaw: FirstFlaw

    @classmethod
    def none(cls, n_steps: int, n_envs: int, info_keys: Iterable[str]) -> "Iterations":
        no_faults = jnp.zeros((n_steps, len(KINDS), n_envs), bool)
        return cls(jnp.int32(0), Finished.none(info_keys), Report.empty(), no_faults, FirstFlaw.of(None))

    def checking(self, steps: Steps, flaws: Flaw | None) -> "Iterations":
        """With the faults and the first flaw of that rollout."""
        parts = (steps.obs, steps.action, steps.reward, steps.next_obs)
        faults = jnp.stack([not_finite(part, steps.reward) for part in parts], axis=1)
        return self._replace(faults=faults, flaw=FirstFlaw.of(flaws))

    @property
    def is_faulty(self) -> jax.Array:
        return self.faults.any() | (self.flaw.code > 0)

    @property
    def envs_are_sound(self) -> bool:
        return not (np.asarray(self.faults).any() or np.asarray(self.flaw.code))

    @property
    def is_sound(self) -> jax.Array:
        return ~self.is_faulty & jnp.isfinite(self.report.metrics).all()

    def report_to(self, learner: Learner, episodes: EpisodeLog) -> None:
        self.finished.move_to(episodes)
        learner.record(int(self.done), self.report)
        if self.envs_are_sound:
            return
        n_envs, faults = learner.algorithm.n_envs, np.argwhere(np.asarray(self.faults)).tolist()
        flawed_time, flawed_env = divmod(int(self.flaw.place), n_envs)
        if faults and (not self.flaw.code or faults[0][0] <= flawed_time):
            time, kind, env = faults[0]
            raise fault(KINDS[kind], env, learner.num_timesteps + (time + bool(kind)) * n_envs)
        error = refusal(learner.spec, int(self.flaw.code), float(self.flaw.value), flawed_env, "step")
        say_when(error, f"step {learner.num_timesteps + (flawed_time + 1) * n_envs:,}")
        raise error


class CompiledLoop(DeviceLoop):
    """The training loop for JAX envs.

    `saved` holds the envs' state from a checkpoint; without it they start afresh.
    """

    def __init__(self, learner: Learner, env: JaxEnv, episodes: EpisodeLog, seed: int, saved: Tensors) -> None:
        super().__init__(learner, episodes, seed)
        self._envs = JaxEnvBatch(env, learner.algorithm.n_envs, episodes.info_keys)
        self._lineup = lineup_of(learner.algorithm, learner.spec)
        self._start = jit_for(learner.device, self._traced_start)
        self.playing_shapes = self._start.eval_shape(seed_words(0))[0]
        self._reported = self._envs.reported_keys(self.playing_shapes.envs)
        self._reported += self._lineup.keys if self._lineup else []
        self._playing = self.start(seed, 0, saved) if saved else None

    def start(self, seed: int, iterations: int, saved: Tensors) -> Playing:
        if saved:
            saved = {"envs.lost": np.zeros(self._envs.n_envs, np.float32), **saved}  # Older checkpoints have none.
            if (own := self.playing_shapes.own_returns) is not None:  # Nor these, so their episodes report none.
                saved = {"envs.own_returns": np.full(own.shape, np.nan, np.float32), **saved}
            return from_tensors(self.playing_shapes, saved, "envs", self.learner.device)
        playing, flaw = self._start(seed_words(seed, 2, iterations))
        raise_any(self.learner.spec, flaw, "reset")
        return playing

    def _traced_start(self, words: jax.Array) -> tuple[Playing, Flaw | None]:
        (playing, flaw), env = start_playing(self._envs, self.learner.spec, key_from(words)), self._envs.env
        limits = first_limits(self.learner.algorithm, None if isinstance(env, BatchedJaxEnv) else env.max_episode_steps)
        if limits is not None:
            playing = playing._replace(envs=playing.envs._replace(elapsed=jnp.asarray(-limits, jnp.int32)))
        if self._lineup:
            playing = playing._replace(own_returns=jnp.zeros((self._envs.n_envs, len(self._lineup.keys)), jnp.float32))
        return playing, flaw

    def no_progress(self) -> Iterations:
        return Iterations.none(self.learner.rule.data.n_steps, self._envs.n_envs, self._reported)

    def turn(self, hyper: jax.Array, dataset: Any, before: jax.Array, carry: Any, guarded: bool) -> Any:
        """A rollout with a fault is never counted. If `guarded`, it is not learned from either."""
        (state, playing, progress), rule = carry, self.learner.rule
        memory, playing, steps, totals, flaws = collect(
            self._envs, rule.spec, rule.behaviour(hyper, state), state.memory, playing, rule.data.n_steps
        )
        progress = progress.checking(steps, flaws)
        selects = guarded and rule.learns_without_branching
        learn_from = functools.partial(rule.learn_if, ~progress.is_faulty) if selects else rule.learn

        def learn(_: Any, carry: tuple[LearnerState, Iterations]) -> tuple[LearnerState, Iterations]:
            state, report = learn_from(hyper, carry[0], dataset, steps)
            finished = carry[1].finished.add(steps.ended, *totals)
            return state, progress._replace(done=progress.done + 1, finished=finished, report=report)

        start = (state._replace(memory=memory), progress)
        if guarded and not selects:  # A loop of one turn or none: unlike `lax.cond`, it leaves replay in place.
            state, after = jax.lax.fori_loop(0, jnp.where(progress.is_faulty, 0, 1), learn, start)
            return state, playing, after
        state, after = learn(0, start)
        return state, playing, jax.tree.map(functools.partial(jnp.where, progress.is_faulty), start[1], after)
