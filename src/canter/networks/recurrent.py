"""A network with an LSTM between its encoder and its last layers."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.networks.encoders import Encoder, make_encoder
from canter.networks.heads import ActionParameters, Distribution
from canter.networks.layers import MLP, Architecture, Dense, product
from canter.steps import Spec, Tree
from canter.stored import stored_as


@stored_as("hidden", "cell")
class Memory(NamedTuple):
    """An LSTM's state, each `[..., size]`."""

    hidden: jax.Array
    cell: jax.Array

    @classmethod
    def blank(cls, n: int, size: int) -> "Memory":
        return cls(jnp.zeros((n, size), jnp.float32), jnp.zeros((n, size), jnp.float32))


@stored_as("of_input", "of_hidden")
class LSTM(eqx.Module):
    """Inputs `[time, batch, n_in]` to the memory after each step. It is cleared before each step that is `first`."""

    of_input: Dense
    of_hidden: jax.Array

    def __init__(self, key: jax.Array, n_in: int, size: int) -> None:
        drawn = jax.random.normal(key, (4 * size, n_in + size), jnp.float32)
        # The forget gate starts mostly open, so that early gradients reach far back.
        self.of_input = Dense(drawn[:, :n_in] / math.sqrt(n_in), jnp.zeros(4 * size, jnp.float32).at[:size].set(2))
        self.of_hidden = drawn[:, n_in:] / math.sqrt(size)

    def __call__(self, memory: Memory, inputs: jax.Array, first: jax.Array) -> Memory:
        def step(before: Memory, given: tuple[jax.Array, jax.Array]) -> tuple[Memory, Memory]:
            driven, starts = given
            hidden, cell = (jnp.where(starts[None], 0, x) for x in before)
            forget, admit, candidate, reveal = jnp.split(driven + product(self.of_hidden, hidden), 4)
            cell = _gate(forget) * cell + _gate(admit) * jnp.tanh(candidate)
            after = Memory(_gate(reveal) * jnp.tanh(cell), cell)
            return after, after

        time, batch = first.shape
        driven = self.of_input(inputs.reshape(time * batch, -1).T).reshape(-1, time, batch).swapaxes(0, 1)
        _, memories = jax.lax.scan(step, Memory(memory.hidden.T, memory.cell.T), (driven, first))
        return Memory(*(x.swapaxes(1, 2) for x in memories))


def _gate(x: jax.Array) -> jax.Array:
    """The sigmoid, by way of tanh, which a CPU computes faster."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


@stored_as("encoder", "lstm", "mlp")
class RecurrentNetwork(eqx.Module):
    """Observations `[time, batch, ...]` to `[time, batch, n_out]`, and the memory after each step."""

    encoder: Encoder
    lstm: LSTM
    mlp: MLP

    def __init__(
        self, key: jax.Array, spec: Spec, n_out: int, architecture: Architecture, size: int, gain: float = 1.0
    ) -> None:
        lstm_key, key = jax.random.split(key)
        self.encoder = make_encoder(key, spec, architecture)
        self.lstm = LSTM(lstm_key, self.encoder.size, size)
        self.mlp = MLP(key, size, n_out, architecture, gain)

    def __call__(self, memory: Memory, obs: Tree, first: jax.Array) -> tuple[jax.Array, Memory]:
        memories = self.lstm(memory, self.encoder(obs), first)
        return self.mlp(memories.hidden), memories

    def step(self, memory: Memory, obs: Tree, first: jax.Array) -> tuple[jax.Array, Memory]:
        """The same for one step, with no time axis."""
        results = self(memory, *jax.tree.map(lambda x: x[None], (obs, first)))
        return jax.tree.map(lambda x: x[0], results)


@stored_as("network", "log_std")
class RecurrentActor(eqx.Module):
    network: RecurrentNetwork
    log_std: jax.Array | None

    def distribution(self, outputs: jax.Array, obs: Tree) -> Distribution:
        return ActionParameters(outputs, self.log_std).distribution(self.network.encoder.spec, obs)
