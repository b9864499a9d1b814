"""Training in a simulator that steps batches of PyTorch tensors. What it gives stays on its device."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.jax_checks import raise_any
from canter.envs.jax_env import seed_words
from canter.envs.seeding import GlobalStreams, seed_globals
from canter.envs.simulators.log import SimulatorLog
from canter.envs.simulators.simulator import TensorStep
from canter.envs.source import EnvSource
from canter.envs.vec_env import say_when
from canter.errors import EnvError
from canter.runs import signals
from canter.runs.tensor_file import Tensors
from canter.steps import Seen, Spec, Tree
from canter.training.backend import jit_for
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner
from canter.training.loops.compiled import Iterations
from canter.training.loops.dlpack import Bridge
from canter.training.loops.host import HostLearning
from canter.training.loops.loop import Loop
from canter.training.loops.stagger import first_limits
from canter.training.loops.tape import Playing, Reader, Row, Tape
from canter.training.state import LearnerState, Report

_CURRICULUM = "envs.curriculum_step"
_USUAL_EPISODE = 1000  # Steps, for a task with no time limit.


class SimulatorLoop(Loop):
    """The training loop for PyTorch simulators.

    Each step is a compiled call to act, the simulator's step, and a call that writes to the `Tape`.

    The host reads the episodes and any fault once, as `run` ends. Nothing is learned from a fault or after it.
    """

    def __init__(self, learner: Learner, source: EnvSource, episodes: EpisodeLog, seed: int, saved: Tensors) -> None:
        assert source.simulator
        self._learner, self._episodes, self._seed = learner, episodes, seed
        self._simulator = simulator = source.simulator
        self.envs, self._bridge = source.open(simulator.n_envs), Bridge(simulator.device, learner.device)
        self._streams, self._log, self._n_steps = GlobalStreams(), SimulatorLog(), learner.rule.data.n_steps
        frames = Spec(simulator.observation_space, simulator.action_space)
        self._reader = Reader(learner.spec, frames, learner.algorithm.frame_stack)

        on_device = functools.partial(jit_for, learner.device)
        self._start, self._act = on_device(self._reader.start), on_device(self._traced_act)
        self._pass, self._write = on_device(self._reader.step), on_device(self._traced_write, donate_argnums=0)
        self._blank_tape, self._no_progress = on_device(self._traced_blank_tape), on_device(self._traced_no_progress)
        self._learn = learner.program(self._traced_learn)
        self._on_host = HostLearning(learner) if learner.store.is_on_host else None

        self._playing: Playing | None = None
        self._tape: Tape | None = None
        self._trace: list[Any] = []
        self._age = self._count = 0
        """The steps of each env since training first reset them, and those of all envs in the run."""
        if _CURRICULUM in saved:
            simulator.curriculum_step = int(saved[_CURRICULUM])

    def run(self, n_iterations: int) -> None:
        learner, progress = self._learner, None
        if not all(map(operator.is_, self._trace, self._simulator.trace())):  # The user has played in it.
            self.restart_episodes()
        self._count = learner.num_timesteps
        try:
            with self._streams.in_use():
                for _ in range(n_iterations):
                    if signals.received() or (memory := self._collect()) is None:
                        break
                    assert self._tape
                    after = self._learn(self._tape.rows, memory, progress or self._no_progress(self._tape.rows))
                    if self._on_host:
                        self._learn_on_host(after, memory)
                    else:
                        progress = after
        finally:
            self._trace = self._simulator.trace()
            if progress:
                self._report(progress)

    def metrics(self, for_row: bool) -> dict[str, float]:
        return self._log.metrics(for_row)

    def tensors(self) -> Tensors:
        count = self._simulator.curriculum_step
        return {} if count is None else {_CURRICULUM: np.array(count, np.int64)}

    def restart_episodes(self) -> None:
        self._playing = None

    def _collect(self) -> list[jax.Array] | None:
        """Fill the tape, and return the memory; or None, if it was asked to stop first."""
        learner = self._learner
        weights, memory = (learner.hyper, learner.weights()), learner.memory()
        # After a stop or an error, steps are gone, so the episodes cannot go on.
        (playing, self._playing), (tape, self._tape) = (self._playing, None), (self._tape, None)
        with signals.interruptible():
            try:
                if playing is None:
                    playing, memory = self._reset(weights, memory)
                for _ in range(self._n_steps):
                    if signals.received():
                        return None
                    self._count += self._simulator.n_envs
                    memory, decision, step = self._step(weights, memory, playing.seen)
                    outcome = self._bridge.to_jax(step[:6])
                    tape = tape or self._blank_tape(playing, decision, outcome)
                    tape, playing = self._write(tape, playing, decision, outcome)
                    self._log.add(step)
            except EnvError as error:
                say_when(error, f"step {self._count:,}")
                raise
        self._playing, self._tape, self._age = playing, tape, self._age + self._n_steps
        return memory

    def _step(self, weights: Any, memory: list[jax.Array], seen: Seen) -> tuple[list[jax.Array], Any, TensorStep]:
        memory, decision, actions = self._act(weights, memory, seen)
        return memory, decision, self._simulator.step(self._bridge.to_torch(actions))

    def _reset(self, weights: Any, memory: list[jax.Array]) -> tuple[Playing, list[jax.Array]]:
        """Then the envs play on, unlearned, until they are as far into their episodes as training had taken them.

        Otherwise a run that is often evaluated would learn from nothing but the starts of episodes.
        """
        simulator, seed = self._simulator, int(seed_words(self._seed, 2, self._count)[0] >> 2)
        seed_globals(seed)
        with simulator.curriculum_paused():
            playing, flaw = self._start(self._bridge.to_jax(simulator.reset(seed)))
            raise_any(self._learner.spec, flaw, "reset")
            limits = first_limits(self._learner.algorithm, simulator.max_episode_steps)
            length = simulator.max_episode_steps or _USUAL_EPISODE
            n_unlearned = self._age % length
            if limits is not None and simulator.cut_episodes(limits):
                n_unlearned = min(self._age, length)  # The envs are spread out only once every cut has come.
                playing = playing._replace(lengths=jax.device_put(-limits.astype(np.int32), self._learner.device))
            for _ in range(n_unlearned):
                if signals.received():
                    break
                memory, decision, step = self._step(weights, memory, playing.seen)
                playing = self._pass(playing, decision, self._bridge.to_jax(step[:6]))[0]
        # To replay and to a policy's memory this is a start, since the steps before it are not theirs.
        seen = playing.seen
        start = np.ones(seen.first.shape, bool), np.zeros(seen.reward.shape, np.float32)
        return playing._replace(seen=Seen(seen.obs, *jax.device_put(start, self._learner.device))), memory

    def _report(self, progress: Iterations) -> None:
        progress = jax.device_get(progress)
        self._log.read()
        if not progress.is_sound:
            self.restart_episodes()
        try:
            progress.report_to(self._learner, self._episodes)
        finally:
            if not progress.envs_are_sound:
                self._simulator.explain_fault()
        if self._episodes.count:
            self._simulator.warn_of_unseen_keys()

    def _learn_on_host(self, checked: Iterations, memory: list[jax.Array]) -> None:
        assert self._on_host and self._tape
        self._report(checked._replace(done=np.int32(0)))  # type: ignore[arg-type]
        self._on_host.start(jax.device_get(self._tape.rows.steps), memory)
        self._on_host.settle()

    def _traced_act(self, weights: tuple[jax.Array, list[jax.Array]], leaves: list[jax.Array], seen: Seen) -> Any:
        memory, action, extras = self._learner.behaviour(*weights).act(self._memory_of(leaves), seen)
        # The fault is found later, and until then a NaN must not reach the physics.
        harmless = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), action)
        return jax.tree.leaves(memory), (action, extras), self._learner.spec.decode_action(harmless)

    def _traced_blank_tape(self, playing: Playing, decision: Tree, outcome: Tree) -> Tape:
        return Tape.blank(jax.eval_shape(self._reader.step, playing, decision, outcome)[1], self._n_steps)

    def _traced_write(self, tape: Tape, playing: Playing, decision: Tree, outcome: Tree) -> tuple[Tape, Playing]:
        playing, row = self._reader.step(playing, decision, outcome)
        return tape.with_row(row), playing

    def _traced_no_progress(self, rows: Row) -> Iterations:
        return Iterations.none(self._n_steps, self._simulator.n_envs, rows.totals[2])

    def _traced_learn(
        self, hyper: jax.Array, state: LearnerState, dataset: Any, rows: Row, memory: Any, before: Iterations
    ) -> tuple[LearnerState, Iterations]:
        """With replay on the host, it only checks the steps and counts their episodes."""
        steps = rows.steps
        checked = before.checking(steps, rows.flaw)
        checked = jax.tree.map(functools.partial(jnp.where, before.is_sound), checked, before)
        # Of thousands of episodes that end together only the last are kept, and neighbours share a terrain.
        order = np.random.default_rng(0).permutation(self._simulator.n_envs)

        def learn(_: Any, carry: tuple[LearnerState, Iterations]) -> tuple[LearnerState, Iterations]:
            state, report = carry[0], Report.empty()
            if not self._on_host:
                state = state._replace(memory=self._memory_of(memory))
                state, report = self._learner.rule.learn(hyper, state, dataset, steps)
            finished = checked.finished.add(*jax.tree.map(lambda x: x[:, order], (steps.ended, *rows.totals)))
            return state, checked._replace(done=checked.done + 1, finished=finished, report=report)

        # A loop of one turn or none: unlike `lax.cond`, it leaves replay in place.
        return jax.lax.fori_loop(0, jnp.where(checked.is_sound, 1, 0), learn, (state, checked))

    def _memory_of(self, leaves: list[jax.Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._learner.rule.shapes.memory), leaves)
