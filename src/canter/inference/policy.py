"""A trained policy, acting in the env's own units."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Space

from canter.envs.jax_env import seed_words
from canter.envs.masks import leaves_no_action, stack_masks
from canter.errors import DimensionMismatch, InvalidDistribution, InvalidHyperparameter, NonFiniteError
from canter.inference.inputs import check_whole_numbers
from canter.inference.team_policy import actions_by_agent, joint_observation
from canter.spaces import leaves, split_mask
from canter.steps import MASK, UNMASKED, Seen, Spec, Tree, with_mask
from canter.training.acting import Memory
from canter.training.backend import jit_for
from canter.training.faults import not_finite
from canter.training.jax_internals import pruned
from canter.training.learner import Learner


class Inference:
    """A learner's compiled `act`, shared by all the policies taken from it."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.act = jit_for(learner.device, self._act, static_argnums=0)

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Whether a step leaves something that the next would use, other than exploration noise."""
        carries = bool(jax.tree.leaves(self.learner.rule.shapes.memory.carry))
        return carries and not self.learner.algorithm.carries_only_noise

    @functools.cached_property
    def reads_reward(self) -> bool:
        """Whether its action, or what it remembers, depends on the reward, as a return-conditioned policy's does."""
        learner = self.learner

        def act(hyper: Any, weights: list[Any], obs: Tree, first: Any, reward: Any) -> Any:
            carry = learner.algorithm.initial_carry(learner.spec, 1)
            return self._act(False, hyper, weights, seed_words(0), carry, Seen(obs, first, reward))

        seen = learner.spec.blank_observation(1), np.ones(1, bool), np.zeros(1, np.float32)
        traced = jax.make_jaxpr(act)(learner.hyper, learner.weights(), *seen)
        return pruned(traced, [True] * len(traced.out_avals))[1][-1]

    def _act(self, deterministic: bool, hyper: Any, weights: list[Any], words: Any, carry: Tree, seen: Seen) -> Any:
        behaviour = self.learner.behaviour(hyper, weights, collecting=False)
        memory, action, _ = behaviour.act(Memory(words, carry), seen, deterministic)
        return memory.key, memory.carry, action


class Policy:
    """The weights as they were when it was made, and the policy's memory between calls."""

    def __init__(self, inference: Inference, deterministic: bool, seed: tuple[int, ...], copy: bool = True) -> None:
        learner = inference.learner
        self._algorithm, self._spec = learner.algorithm, learner.spec
        self._act = functools.partial(inference.act, bool(deterministic), learner.hyper, learner.weights(copy))
        self._words: Any = jax.device_put(seed_words(*seed), learner.device)
        self._device, self._inference = learner.device, inference
        self.reset()

    def reset(self) -> None:
        """Forget what was seen. Call it at the start of each episode."""
        self._carry: Tree = None
        self._n_envs: int | None = None

    def act(self, obs: Tree, reward: Any = None, *, action_mask: Any = None) -> Tree:
        """The action for one observation, or actions for `[n, ...]`, as NumPy. `reward` is that of the step before.

        A return-conditioned policy needs it after an episode's first step; others ignore it.
        If the env gives a mask in its info, pass that as `action_mask`. For a team, all of these are dicts by agent.
        """
        if reward is None:
            if self._n_envs is not None and self._inference.reads_reward:
                raise InvalidHyperparameter(
                    f"A {self._algorithm.name} policy acts on the rewards so far. Pass that of the step before, as in "
                    "policy.act(obs, reward), or call policy.reset() if a new episode starts."
                )
            reward = 0.0
        if team := self._spec.team:
            reward = sum(reward.values()) / len(team) if isinstance(reward, Mapping) else reward
            return actions_by_agent(team, self.act_on_whole(joint_observation(team, obs, action_mask), reward), obs)
        return self.act_on_whole(_with_info_mask(self._spec, obs, action_mask), reward)

    def act_on_whole(self, obs: Tree, reward: Any) -> Tree:
        """As `act`, for an observation that already holds any mask."""
        obs, batch = _as_batch(self._spec, obs)
        n_envs = 1 if batch is None else batch
        if np.shape(reward) not in ((), (n_envs,)):
            raise DimensionMismatch(f"reward has shape {np.shape(reward)}, but needs () or ({n_envs},).")
        first = self._n_envs != n_envs
        if first:
            if jax.tree.leaves(self._carry):
                raise DimensionMismatch(f"obs is a batch of {n_envs} after one of {self._n_envs}; call reset() first.")
            self._carry = jax.device_put(self._algorithm.initial_carry(self._spec, n_envs), self._device)
            self._n_envs = n_envs
        seen = Seen(obs, np.full(n_envs, first), np.full(n_envs, reward, np.float32))
        if not_finite(obs, seen.first).any():
            raise NonFiniteError("The observation given to the policy holds NaN or infinity.")
        if not np.isfinite(seen.reward).all() and self._inference.reads_reward:
            raise NonFiniteError("The reward given to the policy is NaN or infinite.")
        self._words, self._carry, action = self._act(self._words, self._carry, seen)
        action = jax.tree.map(np.asarray, action)
        if not_finite(action, seen.first).any():
            raise NonFiniteError("The policy's action is NaN or infinite: its weights have diverged.")
        action = self._spec.decode_action(action)
        return jax.tree.map(lambda x: x[0], action) if batch is None else action


def _with_info_mask(spec: Spec, obs: Tree, mask: Any) -> Tree:
    if not spec.mask_in_info:
        if mask is not None:
            raise InvalidHyperparameter("action_mask was given, but this policy's env gave no mask in its info.")
        return obs
    obs, undeclared = split_mask(spec.observation_space[UNMASKED], obs)  # type: ignore[index]
    if (mask := undeclared if mask is None else mask) is None:
        raise InvalidHyperparameter(
            f"This policy was trained with action masks: pass action_mask=info[{MASK!r}], or env.action_masks()."
        )
    batch = _batch_size(spec.observation_space[UNMASKED], obs)  # type: ignore[index]
    if batch is not None and (isinstance(mask, Mapping) or not np.iterable(mask) or len(list(mask)) != batch):
        raise DimensionMismatch(f"obs is a batch of {batch}, so action_mask needs a row for each; got {mask!r}.")
    masks = stack_masks(
        [mask] if batch is None else mask, sum(spec.action_choices), lambda _, x: DimensionMismatch(f"action_mask {x}.")
    )
    # A vector env's batch may hold an episode's final observation, whose action is ignored.
    if batch is None and leaves_no_action(masks, spec.action_choices).any():
        raise InvalidDistribution("action_mask leaves no legal action.")
    return with_mask(obs, masks[0] if batch is None else masks)


def _as_batch(spec: Spec, obs: Tree) -> tuple[Tree, int | None]:
    """The encoded observation with a batch axis, and the length of the one that it came with, if any."""
    batch = _batch_size(spec.observation_space, obs)
    encoded = jax.tree.map(np.asarray, spec.encode_observation(obs))
    return jax.tree.map(lambda x: x[None], encoded) if batch is None else encoded, batch


def _batch_size(space: Space, obs: Tree) -> int | None:
    batches = set()
    for leaf, value in leaves(space, obs):
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
            raise DimensionMismatch("obs is the (observation, info) pair that reset() returns; pass its first part.")
        shape = tuple(np.shape(value))
        if leaf.shape not in (shape, shape[1:]) or 0 in shape:
            raise DimensionMismatch(f"obs has shape {shape}, but needs {leaf.shape}, or that after a batch axis.")
        check_whole_numbers(leaf, value)
        batches.add(None if shape == leaf.shape else shape[0])
    if len(batches) > 1:
        raise DimensionMismatch(f"The parts of obs need one batch size, got {batches}.")
    return batches.pop()
