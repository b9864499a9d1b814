"""Playing a JAX env's episodes inside a compiled loop, as `playing.py` would play them from the host."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.jax_batch import BatchState, JaxEnvBatch
from canter.envs.jax_checks import Flaw
from canter.envs.jax_env import JaxEnv, key_from, seed_words, strongly_typed
from canter.envs.source import EnvSource
from canter.errors import EnvError
from canter.inference.act_step import act
from canter.inference.playing import shares
from canter.inference.policy import Inference
from canter.spaces import leaves, map_space, space_to_json
from canter.steps import Seen, Spec, Tree
from canter.training.acting import Memory
from canter.training.backend import jit_for, shapes_of
from canter.training.executables import Executable
from canter.training.faults import not_finite
from canter.training.learner import Learner

_MOST_STEPS, _SECONDS = 1024, 0.1
"""Of one compiled call. Signals and progress lines wait for its end."""
_GAMES_KEPT = 8


class NeedsHost(Exception):
    """Raised if a value may be wrong. Repeating the episodes from the host then gives an error that names it."""


class _Position(NamedTuple):
    envs: BatchState
    seen: Seen
    is_sound: jax.Array


class _Stretch(NamedTuple):
    """What one call has played. `rewards`, `[time, env]`, is 0 after an episode's end.

    `infos` are those of each episode's last step, if that was among these.
    """

    position: _Position
    memory: Memory
    playing: jax.Array
    n_steps: jax.Array
    lengths: jax.Array
    rewards: jax.Array
    infos: dict[str, jax.Array]


class CompiledGame:
    """The two programs that play `n_envs` of `env`. Games that would compile the same ones share them."""

    def __init__(self, inference: Inference, envs: JaxEnvBatch, deterministic: bool) -> None:
        learner = inference.learner
        self.n_envs = n_envs = envs.n_envs

        def start(words: jax.Array) -> _Position:
            state, obs, flaw = envs.reset(key_from(words))
            seen = Seen(inference.spec.encode_observation(obs), jnp.ones(n_envs, bool), jnp.zeros(n_envs, jnp.float32))
            return _Position(state, seen, _is_sound(flaw))

        def play(*arguments: Any) -> _Stretch:
            return _play(learner, envs, deterministic, *arguments)

        starts, plays = jit_for(learner.device, start), jit_for(learner.device, play)
        words = shapes_of(seed_words(0))
        carry = jax.eval_shape(lambda: learner.algorithm.initial_carry(learner.spec, n_envs))
        given = inference.parameters(), jax.eval_shape(starts, words), Memory(words, carry)
        shapes = shapes_of((*given, np.ones(n_envs, bool), np.int32(0)))
        self.start = Executable(functools.partial(starts.lower, words), learner.device)
        self.play = Executable(functools.partial(plays.lower, *shapes), learner.device)


def _compiled_game(inference: Inference, envs: JaxEnvBatch, deterministic: bool) -> CompiledGame | None:
    """None where only the host can play as it must."""
    if not _reads_as_given(inference.spec, envs.env):
        return None
    try:
        game = CompiledGame(inference, envs, deterministic)
        for program in (game.start, game.play):
            program.get()
    except EnvError:
        raise
    except Exception:  # From the host it either works, or fails with the step that it was at.
        return None
    # A callback may have effects, which a second playing would repeat.
    return None if game.start.calls_python or game.play.calls_python else game


class CompiledGames:
    """A learner's latest games. One in a new source of the same env is traced anew, but not compiled."""

    def __init__(self, inference: Inference) -> None:
        def game(source: EnvSource, n_envs: int, deterministic: bool) -> CompiledGame | None:
            assert source.real_jax_env is not None
            return _compiled_game(inference, JaxEnvBatch(source.real_jax_env, n_envs, source.info_keys), deterministic)

        self._game = functools.lru_cache(_GAMES_KEPT)(game)

    def player(
        self, inference: Inference, source: EnvSource, n_envs: int, deterministic: bool, seed: tuple[int, ...]
    ) -> "CompiledPlayer | None":
        """`inference` may be a clone's."""
        game = None if source.real_jax_env is None else self._game(source, n_envs, deterministic)
        return CompiledPlayer(game, inference, seed) if game else None


class CompiledPlayer:
    """A policy in a game: the current weights, and the random stream that runs on from one round to the next."""

    def __init__(self, game: CompiledGame, inference: Inference, seed: tuple[int, ...]) -> None:
        learner = inference.learner
        self.game, self.parameters = game, inference.parameters()
        carry = jax.tree.map(strongly_typed, learner.algorithm.initial_carry(learner.spec, game.n_envs))
        self.memory: Memory = jax.device_put(Memory(seed_words(*seed), carry), learner.device)
        self.steps_at_once = 1

    def rounds(self, n_episodes: int, seed: int, max_steps: int) -> Iterator["CompiledRound"]:
        return (CompiledRound(self, *share, max_steps) for share in shares(n_episodes, self.game.n_envs, seed))


class CompiledRound:
    """A `Round` whose `moves` are many steps each, and show nothing. It raises `NeedsHost` for any error."""

    def __init__(self, player: CompiledPlayer, n_episodes: int, seed: int, max_steps: int) -> None:
        self._player, self._seed, self._max_steps = player, seed, max_steps
        self.n_episodes = n_episodes
        self.returns = np.zeros(n_episodes)
        self.lengths = np.zeros(n_episodes, int)
        self.cut_off = np.zeros(n_episodes, bool)
        self.infos: list[dict[str, float]] = [{} for _ in range(n_episodes)]

    def moves(self) -> Iterator[None]:
        player, game, n = self._player, self._player.game, self.n_episodes
        position, memory = game.start.get()(seed_words(self._seed)), player.memory
        playing, played = np.arange(game.n_envs) < n, 0
        while playing.any() and played < self._max_steps:
            limit, began = np.int32(min(player.steps_at_once, self._max_steps - played)), time.perf_counter()
            stretch = game.play.get()(player.parameters, position, memory, playing, limit)
            position, memory = stretch.position, stretch.memory
            if not np.asarray(position.is_sound):
                raise NeedsHost
            playing, n_steps = np.asarray(stretch.playing), int(np.asarray(stretch.n_steps))
            affordable = int(_SECONDS * n_steps / max(time.perf_counter() - began, 1e-9))
            player.steps_at_once = max(1, min(affordable, 32 * player.steps_at_once, _MOST_STEPS))
            # In float64 and in order, as a loop over the steps would add them.
            self.returns = np.cumsum(np.vstack([self.returns, np.asarray(stretch.rewards)[:n_steps, :n]]), axis=0)[-1]
            self.lengths += np.asarray(stretch.lengths)[:n]
            for key, values in jax.device_get(stretch.infos).items():
                for index in np.flatnonzero(np.isfinite(values[:n])).tolist():
                    self.infos[index][key] = float(values[index])
            played += n_steps
            yield
        self.cut_off = playing[:n]
        player.memory = player.memory._replace(key=memory.key)


def _play(
    learner: Learner,
    envs: JaxEnvBatch,
    deterministic: bool,
    parameters: list[jax.Array],
    position: _Position,
    memory: Memory,
    playing: jax.Array,
    limit: jax.Array,
) -> _Stretch:
    spec = learner.algorithm.roles(learner.spec).actor

    def goes_on(so_far: _Stretch) -> jax.Array:
        return (so_far.n_steps < limit) & so_far.playing.any() & so_far.position.is_sound

    def step(so_far: _Stretch) -> _Stretch:
        (state, seen, _), playing = so_far.position, so_far.playing
        action, memory = act(learner, deterministic, parameters, so_far.memory, seen)
        state, outcome, flaw = envs.step(state, _in_own_dtypes(spec, spec.decode_action(action)))
        is_sound = _is_sound(flaw) & ~not_finite((seen.obs, action, outcome.rewards), playing).any()
        seen = Seen(spec.encode_observation(outcome.obs), jnp.zeros_like(playing), outcome.rewards)
        ends = playing & (outcome.terminated | outcome.truncated)
        return _Stretch(
            _Position(state, seen, is_sound),
            memory,
            playing & ~ends,
            so_far.n_steps + 1,
            so_far.lengths + playing.astype(jnp.int32),
            so_far.rewards.at[so_far.n_steps].set(jnp.where(playing, outcome.rewards, 0)),
            {key: jnp.where(ends, outcome.infos[key], kept) for key, kept in so_far.infos.items()},
        )

    lengths, rewards = jnp.zeros(envs.n_envs, jnp.int32), jnp.zeros((_MOST_STEPS, envs.n_envs), jnp.float32)
    infos = dict.fromkeys(envs.reported_keys(position.envs), jnp.full(envs.n_envs, jnp.nan, jnp.float32))
    return jax.lax.while_loop(goes_on, step, _Stretch(position, memory, playing, jnp.int32(0), lengths, rewards, infos))


def _is_sound(flaw: Flaw | None) -> jax.Array:
    return jnp.array(True) if flaw is None else ~flaw.code.any()


def _in_own_dtypes(spec: Spec, action: Tree) -> Tree:
    return map_space(lambda leaf, x: x.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)), spec.action_space, action)


def _reads_as_given(spec: Spec, env: JaxEnv) -> bool:
    """Origins are subtracted in float64, and the env checks whole numbers against its own space alone."""
    pairs = leaves(spec.observation_space, env.observation_space)
    return not spec.origins and all(
        read.dtype.kind == "f" or space_to_json(read) == space_to_json(given) for read, given in pairs
    )
