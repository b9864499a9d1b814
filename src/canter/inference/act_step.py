"""One step of a trained policy, compiled for calls from Python, where arguments cost more than the arithmetic."""

from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm
from canter.envs.jax_env import seed_words, strongly_typed
from canter.steps import Seen, Tree
from canter.training.acting import Memory
from canter.training.backend import as_default, bytes_in, jit_for, shapes_of
from canter.training.jax_internals import pruned, shared_with_host
from canter.training.learner import Learner

_MOST_BYTES_KEPT = 2**18


def act(
    learner: Learner, deterministic: bool, parameters: list[Any], memory: Memory, seen: Seen
) -> tuple[Tree, Memory]:
    """`parameters` are the learner's `hyper`, then its weights."""
    behaviour = learner.behaviour(parameters[0], parameters[1:], collecting=False)
    memory, action, _ = behaviour.act(memory, seen, deterministic)
    return action, jax.tree.map(strongly_typed, memory)


class _Inputs(NamedTuple):
    """What is written to `hosts` is what a program finds in `arguments`."""

    hosts: list[tuple[int, np.ndarray]]
    arguments: list[Any]
    is_reusable: bool


class ActStep:
    """A policy's compiled step.

    For a batch of `n_envs`. It takes and returns only what actions depend on, and threads may call it at once.

    If it `decodes`, its actions are already in the env's units, and NaN wherever they were not finite.
    """

    def __init__(self, learner: Learner, parameters: list[Any], deterministic: bool, n_envs: int) -> None:
        self._spec = spec = learner.spec
        self._device, self._n_envs = learner.device, n_envs
        carry = jax.eval_shape(lambda: learner.algorithm.initial_carry(spec, n_envs))
        obs = learner.algorithm.roles(spec).actor.blank_observation(n_envs)
        blank = Seen(obs, np.zeros(n_envs, bool), np.zeros(n_envs, np.float32))
        words, seen = shapes_of((seed_words(0), blank))
        self.decodes = spec.action_kind == "continuous" and spec.action_space.dtype == np.float32

        def step(parameters: list[Any], carry: Tree, words: Any, seen: Seen) -> tuple[Tree, Any, Tree]:
            action, memory = act(learner, deterministic, parameters, Memory(words, carry), seen)
            if self.decodes:
                decoded = spec.decode_action(action.astype(jnp.float32))
                action = jnp.where(jnp.isfinite(action).reshape(decoded.shape), decoded, jnp.nan)
            # A carry may be the observation itself, whose memory the next call overwrites.
            return action, memory.key, jax.tree.map(jnp.copy, memory.carry)

        traced, (action, _, _) = jax.make_jaxpr(jit_for(learner.device, step, is_final=False), return_shape=True)(
            shapes_of(parameters), shapes_of(carry), words, seen
        )
        self._structure: Any = jax.tree.structure(action)
        self._n_actions, n_carried = len(jax.tree.leaves(action)), len(jax.tree.leaves(carry))
        n_resident = len(parameters) + n_carried

        def keeping(key: bool, carry: bool) -> tuple[Any, list[bool]]:
            return pruned(traced, [True] * self._n_actions + [key] + [carry] * n_carried)

        self.reads_reward = keeping(True, True)[1][-1]
        self._remembers = any(keeping(False, False)[1][len(parameters) : n_resident])
        self.reads_key = keeping(False, self._remembers)[1][n_resident]
        function, is_read = keeping(self.reads_key, self._remembers)

        def act_step(*inputs: Any) -> Any:
            return list(function(*inputs))

        self.run = jit_for(learner.device, act_step)
        self._is_read = is_read[:n_resident]
        self.reads_only_obs = not (n_carried or self.reads_key or any(is_read[-2:])) and all(
            is_read[n_resident + 1 : -2]
        )
        self._sent = list(compress(enumerate(jax.tree.leaves((words, seen))), is_read[n_resident:]))
        self._may_share = bytes_in(seen) <= _MOST_BYTES_KEPT
        self._idle: list[_Inputs] = []
        self._start: tuple[Algorithm | None, list[jax.Array]] = None, []

    def initial_carry(self, algorithm: Algorithm) -> list[jax.Array]:
        """Its leaves. The members of a sweep share this step, each with an algorithm of its own."""
        made_for, carry = self._start
        if made_for is not algorithm:
            with as_default(self._device):
                leaves = jax.tree.leaves(algorithm.initial_carry(self._spec, self._n_envs))
                carry = jax.device_put([strongly_typed(x) for x in leaves], self._device)
            self._start = algorithm, carry
        return carry

    def picked(self, parameters: list[Any]) -> list[Any]:
        """Those that `run` takes. If it `reads_only_obs`, the observation's leaves are all that follow."""
        return list(compress(parameters, self._is_read))

    def __call__(
        self, parameters: list[Any], carry: list[Any], words: Any, obs: list[np.ndarray], first: bool, reward: Any
    ) -> tuple[Tree, Any, list[Any]]:
        """Return `(action, words, carry)`, the first two as NumPy. What all envs share needs no batch axis."""
        try:
            inputs = self._idle.pop()  # No other call can have them until they are put back.
        except IndexError:
            inputs = self._new_inputs()
        values = words, *obs, first, reward
        for place, host in inputs.hosts:
            host[...] = values[place]
        results, n = self.run(*compress(parameters + carry, self._is_read), *inputs.arguments), self._n_actions
        # This waits for the program, which then has no more use for its inputs.
        action = np.asarray(results[0]) if n == 1 else self._structure.unflatten(map(np.asarray, results[:n]))
        if inputs.is_reusable:
            self._idle.append(inputs)
        if self.reads_key:
            words, n = np.asarray(results[n]), n + 1
        return action, words, results[n:] if self._remembers else carry

    def _new_inputs(self) -> _Inputs:
        if self._may_share:
            pairs = {place: pair for place, like in self._sent if (pair := shared_with_host(like, self._device))}
            if len(pairs) == len(self._sent):
                return _Inputs([(place, x[0]) for place, x in pairs.items()], [x[1] for x in pairs.values()], True)
            self._may_share = False
        hosts = [(place, np.empty(like.shape, like.dtype)) for place, like in self._sent]
        return _Inputs(hosts, [host for _, host in hosts], False)
