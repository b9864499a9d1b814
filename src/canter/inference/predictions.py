"""A world model's open-loop predictions of an episode, beside what really happened."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.algorithms.dreamer import Dreamer
from canter.envs.jax_env import key_from, seed_words
from canter.envs.vec_env import HostEnvs
from canter.errors import InvalidHyperparameter
from canter.inference.playing import Round
from canter.networks.images import image_axes
from canter.runs.writing import replacing
from canter.spaces import leaves
from canter.steps import Seen, Tree
from canter.training.acting import Memory
from canter.training.backend import RUNS_ONCE, jit_for
from canter.training.learner import Learner

_MOST_FRAMES, _MOST_CURVES, _CURVES_IN_A_ROW = 16, 12, 4


class Predictions(NamedTuple):
    """One episode's observations, `[time, ...]`, with choices counted from 0.

    The model saw the first `context` of them, and predicted the rest from the actions alone.
    """

    real: Tree
    predicted: Tree
    context: int


def write_predictions(
    learner: Learner, envs: HostEnvs, path: Path, context: int, horizon: int, seed: int
) -> Predictions:
    """Play an episode in the first of `envs`, for at most `context + horizon` observations, and write a PNG."""
    if not isinstance(learner.algorithm, Dreamer):
        raise InvalidHyperparameter(f"{learner.algorithm.name} has no world model to predict with; dreamer has one.")
    state = learner.state
    state = state._replace(learning=state.learning._replace(replay=None))
    real, actions = _play(learner, state, envs, context + horizon - 1, learner.algorithm.action_repeat, seed)
    spec = learner.algorithm.roles(learner.spec).actor
    real = spec.picked(real)
    context = min(context, len(jax.tree.leaves(actions)[0]))

    def predict(hyper: jax.Array, state: Any, obs: Tree, actions: Tree, words: jax.Array) -> Tree:
        algorithm, policy, scaling, *_ = learner.rule.behaviour(hyper, state, collecting=False)
        assert isinstance(algorithm, Dreamer)
        predicted = algorithm.open_loop(policy, scaling.for_actor(obs), actions, key_from(words))
        return scaling.of_role(spec).restore_obs(predicted)

    given = learner.hyper, state, jax.tree.map(lambda x: x[:context], real), actions, seed_words(seed, 7)
    predicted = jit_for(learner.device, predict, compiler_options=RUNS_ONCE)(*given)
    predictions = Predictions(real, jax.tree.map(np.asarray, predicted), context)
    _draw(predictions, spec.observation_space, path)
    return predictions


class _Explorer:
    """The exploring policy, for one episode. `action` is its latest, as the model knows it: not scaled or clipped."""

    def __init__(self, learner: Learner, state: Any, n_envs: int, seed: int) -> None:
        def act(hyper: jax.Array, state: Any, memory: Memory, seen: Seen) -> Any:
            return learner.rule.behaviour(hyper, state, collecting=False).act(memory, seen)[:2]

        self._spec = learner.spec
        self._act = functools.partial(jit_for(learner.device, act, compiler_options=RUNS_ONCE), learner.hyper, state)
        carry = jax.tree.map(np.asarray, learner.algorithm.initial_carry(learner.spec, n_envs))
        self._memory = jax.device_put(Memory(seed_words(seed, 6), carry), learner.device)

    def reset(self) -> None:
        self.action: Tree = None

    def act_on_whole(self, obs: Tree, reward: np.ndarray) -> Tree:
        first = np.full(len(reward), self.action is None)
        seen = Seen(self._spec.encode_observation(obs), first, reward.astype(np.float32))
        self._memory, action = self._act(self._memory, seen)
        self.action = jax.tree.map(np.asarray, action)
        return self._spec.decode_action(self.action)


def _play(learner: Learner, state: Any, envs: HostEnvs, n_actions: int, repeat: int, seed: int) -> tuple[Tree, Tree]:
    """Observations, the final one included, and the exploring policy's actions between them, without repeats."""
    explorer, encode = _Explorer(learner, state, envs.n_envs, seed), learner.spec.encode_observation
    moves = Round(explorer, envs, 1, seed, n_actions * repeat).moves()
    observations, actions = [], []
    for count, move in enumerate((move for move in moves if move.counted[0]), start=1):
        if count == 1:
            observations.append(encode(move.obs))
        if count % repeat == 0 or move.step.dones[0]:
            actions.append(explorer.action)
            observations.append(encode(move.step.final_obs))
    real, taken = (jax.tree.map(lambda *x: np.stack(x)[:, 0], *steps) for steps in (observations, actions))
    return real, taken


def _draw(predictions: Predictions, space: Any, path: Path) -> None:
    """Each image gets a strip of frames, and the first few other numbers a curve each."""
    from matplotlib.figure import Figure

    strips: list[tuple[str, np.ndarray]] = []
    curves: list[tuple[str, np.ndarray]] = []
    names = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(predictions.real)]
    for name, (leaf, *pair) in zip(names, leaves(space, predictions.real, predictions.predicted), strict=True):
        both = np.stack(pair).astype(np.float32)
        if axes := image_axes(leaf):
            both = np.moveaxis(both, [axis + 2 for axis in axes], (2, 3))
            strips.append((f"obs{name}", both.reshape(*both.shape[:4], -1)))
        else:
            for index in list(np.ndindex(leaf.shape))[: _MOST_CURVES - len(curves)]:
                curves.append((f"obs{name}{list(index) or ''}", both[:, :, *index]))
    heights = [3.0] * len(strips) + [2.2 * math.ceil(len(curves) / _CURVES_IN_A_ROW)] * bool(curves)
    figure = Figure(figsize=(12, sum(heights)), dpi=90, layout="constrained")
    panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, frames) in zip(panels, strips, strict=False):
        _draw_strip(panel.add_subplot(), name, frames, predictions.context)
    if curves:
        _draw_curves(panels[-1], curves, predictions.context)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png")


def _draw_strip(axes: Any, name: str, frames: np.ndarray, context: int) -> None:
    """`frames` is `[real or predicted, time, height, width, channels]`. Any but three channels are averaged."""
    times = np.linspace(0, frames.shape[1] - 1, min(frames.shape[1], _MOST_FRAMES)).round().astype(int)
    frames = frames[:, times] if frames.shape[-1] == 3 else frames[:, times].mean(axis=-1, keepdims=True).repeat(3, -1)
    real, predicted = np.clip((frames - frames[0].min()) / (np.ptp(frames[0]) or 1), 0, 1)
    tiles = np.pad(
        [real, predicted, np.abs(predicted - real)], [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1
    )
    height, width = tiles.shape[2:4]
    axes.imshow(tiles.transpose(0, 2, 1, 3, 4).reshape(3 * height, -1, 3), interpolation="nearest")
    axes.axvline(width * (times < context).sum() - 0.5, color="tab:orange", linewidth=3)
    axes.set_xticks(width * (np.arange(len(times)) + 0.5) - 0.5, times)
    axes.set_yticks(height * (np.arange(3) + 0.5) - 0.5, ["real", "model", "error"])
    axes.set_title(f"{name} by step: right of the line, the model is given only the actions", parse_math=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_curves(panel: Any, curves: list[tuple[str, np.ndarray]], context: int) -> None:
    columns = min(len(curves), _CURVES_IN_A_ROW)
    for place, (name, (real, predicted)) in enumerate(curves, start=1):
        axes = panel.add_subplot(math.ceil(len(curves) / columns), columns, place)
        axes.plot(real, color="black", label="real")
        axes.plot(predicted, color="tab:blue", label="model")
        axes.axvline(context - 0.5, color="tab:orange", label="actions only from here")
        axes.set_title(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    panel.axes[0].legend(frameon=False, fontsize="small")
