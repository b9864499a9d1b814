"""Values, Q-values and action probabilities, from raw observations and in the env's own units."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from canter.algorithms import Algorithm
from canter.envs.values import as_leaf, without_tensors
from canter.errors import DimensionMismatch, InvalidHyperparameter, NonFiniteError, RlError
from canter.game import is_game
from canter.inference.inputs import all_finite, batch_size, missing_entries, with_info_mask
from canter.inference.policy import Inference
from canter.inference.team_policy import joint_observation
from canter.spaces import map_space, split_mask
from canter.steps import Spec, Tree
from canter.team import STATE
from canter.training.backend import jit_for
from canter.training.learner import Learner
from canter.training.state import LearnerState

_ROUNDING = 1e-6


class Values:
    """The compiled calls of a learner, which its clones may share. Each method takes the `Inference` of one of them."""

    def __init__(self, learner: Learner) -> None:
        rule = learner.rule
        self._critic_spec = learner.algorithm.roles(learner.spec).critic

        def call(method: str, hyper: jax.Array, state: LearnerState, obs: Tree, *action: Tree) -> jax.Array:
            algorithm, policy, scaling, *_ = rule.behaviour(hyper, state, collecting=False)
            compute = getattr(algorithm, method)
            if method == "action_probabilities":
                return compute(policy, scaling.for_actor(obs))
            obs = scaling.of_role(self._critic_spec).scale_obs(obs)
            return scaling.restore_values(compute(state.learning.agent, obs, *action))

        self._compiled = functools.cache(lambda method: jit_for(learner.device, functools.partial(call, method)))

    def value(self, inference: Inference, obs: Tree, action_mask: Any, state: Tree) -> Any:
        _check_offered(inference, "value")
        spec = self._critic_spec
        if (state is not None) != bool(spec.team and spec.team.state_space is not None):
            raise InvalidHyperparameter(
                "This team's critic reads the env's global state: pass state=env.state()."
                if state is None
                else "state was given, but this critic reads no global state."
            )
        obs = inference.names.observed(obs).obs if inference.names else obs
        self._check_critics_entries(obs)
        rows, batch = _observed(spec, obs, action_mask, state)
        if not _has(inference.learner.algorithm, "state_values"):
            return self._q_values(inference, obs, inference.predict(obs, True, (0,), action_mask), action_mask)
        values = self._call(inference, "state_values", rows)
        if spec.team:
            assert inference.lineup
            idle = {name for x in inference.lineup.sides if x not in inference.lineup.learners for name in x.team.names}
            wanted = obs.keys() - idle  # A team that does not learn has no critic.
            return {name: _unbatched(values[:, i], batch) for i, name in enumerate(spec.team.names) if name in wanted}
        return _unbatched(values, batch)

    def q_values(self, inference: Inference, obs: Tree, action: Tree, action_mask: Any) -> Any:
        _check_offered(inference, "q_values")
        if (names := inference.names) is None:
            return self._q_values(inference, obs, action, action_mask)
        observed = names.observed(obs)
        if action is not None:
            return self._q_values(inference, observed.obs, names.coded(action, observed), action_mask)
        q = self._q_values(inference, observed.obs, None, action_mask)
        return names.by_option(q, observed) if inference.spec.action_kind == "discrete" else q

    def _q_values(self, inference: Inference, obs: Tree, action: Tree, action_mask: Any) -> Any:
        spec = self._critic_spec
        self._check_critics_entries(obs)
        rows, batch = _observed(spec, obs, action_mask)
        if spec.action_kind == "discrete":
            q, legal = self._call(inference, "action_values", rows, None), spec.action_mask(rows)
            # An episode's final observation may rule out every action, and still has a value.
            q = q if legal is None else np.where(legal | ~legal.any(axis=1, keepdims=True), q, -np.inf)
            if action is None:
                return _unbatched(q, batch)
            actions, batch = _acted(spec, action, batch)
            return _unbatched(q[np.arange(len(q)), actions], batch)
        action = inference.predict(obs, True, (0,), action_mask) if action is None else action
        actions, batch = _acted(spec, action, batch)
        rows, actions = jax.tree.map(lambda x: np.broadcast_to(x, (batch or 1, *x.shape[1:])), (rows, actions))
        return _unbatched(self._call(inference, "action_values", rows, actions), batch)

    def action_probabilities(self, inference: Inference, obs: Tree, action_mask: Any) -> Any:
        _check_offered(inference, "action_probabilities")
        spec, observed = inference.spec, inference.names.observed(obs) if inference.names else None
        rows, batch = _observed(spec, observed.obs if observed else obs, action_mask)
        found = _unbatched(self._call(inference, "action_probabilities", rows), batch)
        if not spec.team:
            return inference.names.by_option(found, observed) if inference.names and observed else found
        inference.check_plays(obs)
        spans = itertools.pairwise([0, *itertools.accumulate(map(sum, spec.team.choices))])
        return {name: found[..., a:b] for name, (a, b) in zip(spec.team.names, spans, strict=True) if name in obs}

    def _check_critics_entries(self, obs: Tree) -> None:
        space = self._critic_spec.own_observation_space
        is_joined = self._critic_spec.team or is_game(space)
        if not is_joined and (missing := missing_entries(space, split_mask(space, obs)[0])):
            raise DimensionMismatch(f"obs lacks {missing}, which the critic reads.")

    def _call(self, inference: Inference, method: str, rows: Tree, *action: Tree) -> np.ndarray:
        learner, spec = inference.learner, inference.learner.spec
        hyper, state = inference.parameters()[0], learner.state.with_learning(replay=None)
        found = np.array(self._compiled(method)(hyper, state, rows, *action))
        has_options = method == "action_probabilities" or (action and action[0] is None)
        last = (sum(spec.action_choices),) if has_options else (len(spec.team),) if spec.team and not action else ()
        if found.shape != (needed := (len(jax.tree.leaves(rows)[0]), *last)):
            raise DimensionMismatch(f"{learner.algorithm.name}'s {method} gave {found.shape}, but must give {needed}.")
        return found


def offered(inference: Inference) -> list[str]:
    """Which of `value`, `q_values` and `action_probabilities` this policy has."""
    algorithm, has_choices = inference.learner.algorithm, bool(inference.learner.spec.action_choices)
    exists = {
        "value": _has(algorithm, "state_values") or _has(algorithm, "action_values"),
        "q_values": _has(algorithm, "action_values"),
        "action_probabilities": has_choices and _has(algorithm, "action_probabilities"),
    }
    return [name for name, does in exists.items() if does and not inference.is_recurrent]


def _has(algorithm: Algorithm, method: str) -> bool:
    return getattr(type(algorithm), method) is not getattr(Algorithm, method)


def _check_offered(inference: Inference, wanted: str) -> None:
    if wanted in (others := offered(inference)):
        return
    algorithm = inference.learner.algorithm
    if inference.is_recurrent:
        raise InvalidHyperparameter(
            f"{algorithm.name} acts on the episode so far, so it has no {wanted} for one observation. It has policy(), "
            "for actions, and any mean_value or mean_q among its metrics."
        )
    method = {"value": "state_values", "q_values": "action_values"}.get(wanted, wanted)
    is_continuous = wanted == "action_probabilities" and not inference.learner.spec.action_choices
    why = ", since its actions are continuous" if is_continuous else ""
    is_own = not type(algorithm).__module__.startswith("canter.")
    how = f" To add it, give the algorithm the method {method}." if is_own and not why else ""
    raise InvalidHyperparameter(
        f"{algorithm.name} has no {wanted}{why}. It has: {', '.join([*others, 'predict'])}.{how}"
    )


def _observed(spec: Spec, obs: Tree, mask: Any, state: Tree = None) -> tuple[Tree, int | None]:
    """Checked and encoded, with a batch axis; and the length of the one that it came with, if any."""
    with _as_mismatch("obs"):
        obs = without_tensors(obs)
        whole = joint_observation(spec.team, obs, mask) if spec.team else with_info_mask(spec, obs, mask)
        whole = whole if state is None else whole | {STATE: state}
        batch, encoded = batch_size(spec.observation_space, whole), spec.encode_observation(whole)
    rows = jax.tree.map(lambda x: np.asarray(x)[None] if batch is None else np.asarray(x), encoded)
    if not all(map(all_finite, jax.tree.leaves(rows))):
        raise NonFiniteError("The observation holds NaN or infinity.")
    return rows, batch


def _acted(spec: Spec, action: Tree, n_obs: int | None) -> tuple[Tree, int | None]:
    """As `_observed`. One observation may go with a batch of actions, and one action with a batch of observations."""
    batches = set()

    def checked(leaf: Any, value: Any) -> np.ndarray:
        shape = np.shape(value)
        if (shape != leaf.shape and shape[1:] != leaf.shape) or 0 in shape:
            raise DimensionMismatch(f"action has shape {shape}, but needs {leaf.shape}, or that after a batch axis.")
        batches.add(None if shape == leaf.shape else shape[0])
        value = as_leaf(leaf, value, shape[: len(shape) - len(leaf.shape)], "it")
        if isinstance(leaf, spaces.Box):
            slack = _ROUNDING * np.abs(value)
            if not (all_finite(value) and (value + slack >= leaf.low).all() and (value - slack <= leaf.high).all()):
                raise DimensionMismatch(f"action must lie in {leaf}, but holds {value.min()} to {value.max()}.")
        return value[None] if shape == leaf.shape else value

    with _as_mismatch("action"):
        rows = map_space(checked, spec.action_space, action)
    if len(batches) > 1 or len(sizes := {n_obs, *batches} - {None}) > 1:
        raise DimensionMismatch(f"obs and action need one batch size, got {n_obs} and {batches}.")
    return spec.encode_action(rows), max(sizes, default=None)  # type: ignore[type-var]


@contextlib.contextmanager
def _as_mismatch(name: str) -> Iterator[None]:
    """NumPy refuses text and ragged lists, but cannot say what they were given as."""
    try:
        yield
    except RlError:
        raise
    except (TypeError, ValueError) as error:
        raise DimensionMismatch(f"{name} does not fit its space: {error}") from None


def _unbatched(rows: np.ndarray, batch: int | None) -> Any:
    return rows[0] if batch is None else rows
