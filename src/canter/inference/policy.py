"""A trained policy, acting in the env's own units."""

import functools
import threading
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from canter.algorithms.multi_agent.sided import lineup_of
from canter.data.schema import Schema
from canter.envs.frame_stack import RecentFrames
from canter.envs.jax_env import seed_words
from canter.envs.values import without_tensors
from canter.errors import DimensionMismatch, InvalidHyperparameter, NonFiniteError
from canter.inference.act_step import ActStep
from canter.inference.inputs import all_finite, batch_size, with_info_mask
from canter.inference.names import Names
from canter.inference.plain_step import PlainStep
from canter.inference.team_policy import actions_by_agent, joint_observation
from canter.spaces import map_space, split_mask
from canter.steps import Spec, Tree
from canter.training.learner import Learner

_PLAIN_REWARDS = (float, int, np.float64, np.float32)
_LARGEST_REWARD = 1e38  # A float32 holds it.


class Inference:
    """A learner's compiled steps, shared by all the policies taken from it. `spec` is what they read.

    It has `names` if `schema` is that of a table.
    """

    def __init__(self, learner: Learner, schema: Schema | None = None, has_env: bool = False) -> None:
        self.learner = learner
        self.spec = learner.algorithm.roles(learner.spec).actor
        self.names = Names(schema, self.spec, has_env) if schema and schema.observations else None
        self.lineup = lineup_of(learner.algorithm, learner.spec)
        self._steps: dict[tuple[bool, int], ActStep] = {}
        self._lock = threading.RLock()
        self.plain_steps: dict[bool, PlainStep | None] = {}
        """By `deterministic`, once there is a step for one env."""

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Whether a step leaves something that the next would use, other than exploration noise."""
        carries = bool(jax.tree.leaves(self.learner.rule.shapes.memory.carry))
        return carries and not self.learner.algorithm.carries_only_noise

    @functools.cached_property
    def reads_reward(self) -> bool:
        """Whether its action, or what it remembers, depends on the reward, as a return-conditioned policy's does."""
        return self.step(False, 1).reads_reward

    def check_plays(self, agents: Collection[Any]) -> None:
        """Refuse an agent of a scripted team, whose weights mean nothing."""
        for side in self.lineup.scripted if self.lineup else ():
            if found := [name for name in side.team.names if name in agents]:
                raise InvalidHyperparameter(
                    f"This run has no policy for {found[0]!r}, since its team, {side.name}, was scripted or random. "
                    "Leave that team's agents out."
                )

    def parameters(self, copy: bool = False) -> list[jax.Array]:
        """The current hyperparameters and weights. Training reuses their memory, so to keep them, ask for a `copy`."""
        with self._lock:  # The first call makes the state.
            return [self.learner.hyper, *self.learner.weights(copy)]

    def step(self, deterministic: bool, n_envs: int) -> ActStep:
        if (key := (deterministic, n_envs)) not in self._steps:
            with self._lock:
                if key not in self._steps:
                    step = self._steps[key] = ActStep(self.learner, self.parameters(), deterministic, n_envs)
                    if n_envs == 1:
                        self.plain_steps[deterministic] = PlainStep.of(step, self.spec, self.learner.device)
        return self._steps[key]

    def predict_by_name(self, obs: Any, deterministic: bool, seed: tuple[int, ...], action_mask: Any) -> Any:
        """As `predict`, from and to a table's own values if the policy learned from one."""
        if self.names is None:
            return self.predict(obs, deterministic, seed, action_mask)
        observed = self.names.observed(obs)
        return self.names.chosen(self.predict(observed.obs, deterministic, seed, action_mask), observed)

    def predict(self, obs: Tree, deterministic: bool, seed: tuple[int, ...], action_mask: Any) -> Tree:
        """The first action of a `Policy` with the current weights."""
        plain = self.plain_steps.get(deterministic) if action_mask is None else None
        if plain and (action := plain.act(plain.picked(self.parameters()), obs)) is not None:
            return action
        spec, obs = self.spec, without_tensors(obs)
        whole = joint_observation(spec.team, obs, action_mask) if spec.team else with_info_mask(spec, obs, action_mask)
        self.check_plays(obs)
        parts, batch = _encoded(spec, whole)
        _check_finite(parts)
        step = self.step(deterministic, batch or 1)
        words = seed_words(*seed) if step.reads_key else None
        action, _, _ = step(self.parameters(), step.initial_carry(self.learner.algorithm), words, parts, True, 0.0)
        action = _decoded(spec, step, action, batch)
        return actions_by_agent(spec.team, action, obs) if spec.team else action


class Policy:
    """A snapshot of a trained policy that acts step by step, and keeps its recurrent state between steps.

    Get one from `Trainer.policy()`, and do not construct it yourself. Call `reset` at the start of each episode, and
    `act` at each step. Acting is fastest for a deterministic policy that is given one NumPy vector of floats.

    Args:
        inference: The Trainer's compiled acting functions, which all of its policies share.
        deterministic: Whether to take the most likely or greedy action, or else to sample.
        seed: The integers that seed the sampling.
        copy: Whether to copy the weights. Without a copy, the policy is valid only until the run trains again.
    """

    def __init__(self, inference: Inference, deterministic: bool, seed: tuple[int, ...], copy: bool = True) -> None:
        learner = inference.learner
        self._algorithm, self._spec = learner.algorithm, inference.spec
        self._inference, self._deterministic = inference, bool(deterministic)
        self._parameters, self._words = inference.parameters(copy), seed_words(*seed)
        self._plain: PlainStep | None = None
        self._weights: list[jax.Array] = []
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state and the frame stack, for all envs of a batch. Call it as each episode starts."""
        self._carry: list[jax.Array] = []
        self._n_envs: int | None = None
        n_frames, self._unmasked = self._algorithm.frame_stack, self._spec.own_observation_space
        self._frames = RecentFrames(self._unmasked, n_frames) if n_frames > 1 else None

    def act(self, obs: Tree, reward: Any = None, *, action_mask: Any = None) -> Tree:
        """Return the action for the next observation of the episode, or the actions for a batch of episodes.

        With several agents, the arguments and the result are dicts by agent. A policy that learned from a table takes
        its columns and returns its action values, as `Trainer.predict` does.

        Args:
            obs: One raw observation, or a batch `[n, ...]`. With `frame_stack`, pass single frames: the policy stacks
                them. A recurrent policy needs the same batch size until `reset`.
            reward: The reward of the previous step, as a number or `[n]`. A return-conditioned policy ("dt", or "rcdtp"
                with one target for the episode) needs it after an episode's first step. Others ignore it.
            action_mask: The legal actions, as 1 for each legal option and 0 for each other. Pass it if the env gives
                its mask apart from the observation, as in `info`.

        Returns:
            The action or actions as NumPy, in the env's units and within its bounds.

        Raises:
            DimensionMismatch: `obs` does not fit the observation space, or `reward` does not fit the batch.
            InvalidHyperparameter: The policy needs `reward`, and none was given.
            NonFiniteError: `obs` or the action holds NaN or infinity.
        """
        if (names := self._inference.names) is None:
            return self._act(obs, reward, action_mask)
        observed = names.observed(obs)
        return names.chosen(self._act(observed.obs, reward, action_mask), observed)

    def _act(self, obs: Tree, reward: Any, action_mask: Any) -> Tree:
        if type(obs) is not np.ndarray:
            obs, reward = without_tensors(obs), without_tensors(reward)
        if self._frames:
            obs, undeclared = split_mask(self._unmasked, obs)
            obs, action_mask = self._frames.push(obs), undeclared if action_mask is None else action_mask
        plain = action_mask is None and (reward is None or type(reward) in _PLAIN_REWARDS) and self._plain
        if plain and (action := plain.act(self._weights, obs)) is not None:
            return action
        if reward is None:
            if self._n_envs is not None and self._inference.reads_reward:
                raise InvalidHyperparameter(
                    f"A {self._algorithm.name} policy acts on the rewards so far. Pass that of the step before, as in "
                    "policy.act(obs, reward), or call policy.reset() if a new episode starts."
                )
            reward = 0.0
        if team := self._spec.team:
            reward = sum(reward.values()) / len(team) if isinstance(reward, Mapping) else reward
            whole = joint_observation(team, obs, action_mask)
            self._inference.check_plays(obs)
            return actions_by_agent(team, self.act_on_whole(whole, reward), obs)
        inference = self._inference
        if not self._plain and (found := inference.plain_steps.get(self._deterministic)) and not inference.reads_reward:
            self._weights, self._plain = found.picked(self._parameters), found
        return self.act_on_whole(with_info_mask(self._spec, obs, action_mask), reward)

    def act_on_whole(self, obs: Tree, reward: Any) -> Tree:
        """Return the action for an observation that is already in the form that the networks were trained on.

        Canter's evaluation loops call this method. For an observation as the env returns it, use `act`.

        Args:
            obs: One observation or a batch `[n, ...]` that already includes any action mask and frame stack. For
                several agents it is their joint observation.
            reward: The reward of the previous step, as a number or `[n]`.

        Returns:
            The action or actions as NumPy, in the env's units. For several agents it is their joint action.
        """
        inference = self._inference
        parts, batch = _encoded(self._spec, obs)
        n_envs = batch or 1
        is_plain = type(reward) in _PLAIN_REWARDS and -_LARGEST_REWARD < reward < _LARGEST_REWARD
        if not is_plain and np.shape(reward) not in ((), (n_envs,)):
            raise DimensionMismatch(f"reward has shape {np.shape(reward)}, but needs () or ({n_envs},).")
        first = self._n_envs != n_envs
        if first and self._carry:
            raise DimensionMismatch(f"obs is a batch of {n_envs} after one of {self._n_envs}; call reset() first.")
        _check_finite(parts)
        if not is_plain and not all_finite(reward := np.asarray(reward, np.float32)) and inference.reads_reward:
            raise NonFiniteError("The reward given to the policy is NaN or infinite.")
        step = inference.step(self._deterministic, n_envs)
        carry = step.initial_carry(self._algorithm) if first else self._carry
        action, self._words, self._carry = step(self._parameters, carry, self._words, parts, first, reward)
        self._n_envs = n_envs
        return _decoded(self._spec, step, action, batch)


def _encoded(spec: Spec, obs: Tree) -> tuple[list[np.ndarray], int | None]:
    """An observation's leaves, checked and encoded, and the length of its batch axis, if it has one."""
    batch, obs = batch_size(spec.observation_space, obs), spec.encode_observation(obs)
    return [obs] if type(obs) is np.ndarray else [np.asarray(x) for x in jax.tree.leaves(obs)], batch


def _check_finite(obs: list[np.ndarray]) -> None:
    for part in obs:
        if not all_finite(part):
            raise NonFiniteError("The observation given to the policy holds NaN or infinity.")


def _decoded(spec: Spec, step: ActStep, action: Tree, batch: int | None) -> Tree:
    """In new arrays, and without the batch axis if the observation had none."""
    is_composite = spec.action_kind == "composite"
    if not all_finite(action[1] if is_composite else action):
        raise NonFiniteError("The policy's action is NaN or infinite: its weights have diverged.")
    action = action.copy() if step.decodes else spec.decode_action(action)
    if batch is not None:
        return action
    return map_space(lambda _, x: x[0], spec.action_space, action) if is_composite else action[0]
