"""The recurrent state-space model (RSSM): a recurrent state, here called the memory, and categorical latents."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.dreamer.layers import Activate, Stack, spread
from canter.algorithms.dreamer.sizes import Size
from canter.arrays import Scalar
from canter.networks.layers import Activation, Dense
from canter.stored import stored_as

UNIFORM_MIX = 0.01


def mixed(logits: jax.Array) -> jax.Array:
    """Probabilities over the first axis, none of which can reach 0, so that the KL stays bounded."""
    return (1 - UNIFORM_MIX) * jax.nn.softmax(logits, axis=0) + UNIFORM_MIX / len(logits)


def draw_latents(probs: jax.Array, uniform: jax.Array | None) -> jax.Array:
    """One-hot draws from `[classes, latents, batch]`, as `[classes * latents, batch]`, with the gradient of `probs`.

    `uniform` has a number for each draw. Without it, the probabilities stand in for a draw.
    """
    if uniform is None:
        return probs.reshape(-1, probs.shape[-1])
    classes = len(probs)
    fixed = jax.lax.stop_gradient(probs)
    # A product, since cumsum is slow on a CPU.
    cumulative = jnp.tensordot(jnp.tri(classes - 1, classes, dtype=jnp.float32), fixed, 1, precision="highest")
    chosen = jax.nn.one_hot((cumulative < uniform[None]).sum(axis=0), classes, dtype=jnp.float32, axis=0)
    return (chosen + (probs - fixed)).reshape(-1, probs.shape[-1])


def kl_loss(
    posterior: jax.Array, prior: jax.Array, free_nats: Scalar, dynamics_coef: Scalar, representation_coef: Scalar
) -> tuple[jax.Array, jax.Array]:
    """The loss and the KL, `[...]`, of probabilities `[classes, latents, ...]`.

    One term moves the prior, the other the posterior. Neither does where the KL of all latents is under `free_nats`.
    """

    def kl(p: jax.Array, q: jax.Array) -> jax.Array:
        return (p * (jnp.log(p) - jnp.log(q))).sum(axis=(0, 1))

    dynamics, representation = kl(jax.lax.stop_gradient(posterior), prior), kl(posterior, jax.lax.stop_gradient(prior))
    loss = dynamics_coef * jnp.maximum(dynamics, free_nats) + representation_coef * jnp.maximum(
        representation, free_nats
    )
    return loss, dynamics


@stored_as("embeddings", "of_embeddings", "of_memory", "activate", "gates", "gate_bias")
class BlockGRU(eqx.Module):
    """A GRU whose recurrent weights are block-diagonal. Blocks hear of each other through a narrow embedding."""

    embeddings: tuple[Stack, ...]
    of_embeddings: Dense
    of_memory: jax.Array
    activate: Activate
    gates: jax.Array
    gate_bias: jax.Array

    def __init__(self, size: Size, n_action: int, activation: Activation) -> None:
        inputs = (size.memory, size.latents * size.classes, n_action)
        block = size.memory // size.blocks
        self.embeddings = tuple(Stack(n, (size.width,), activation) for n in inputs)
        fan_in = 3 * size.width + block
        self.of_embeddings = Dense(spread((size.memory, 3 * size.width), fan_in), jnp.zeros(size.memory, jnp.float32))
        self.of_memory = spread((size.blocks, block, block), fan_in)
        self.activate = Activate(size.memory, activation)
        self.gates, self.gate_bias = (
            spread((size.blocks, 3 * block, block), block),
            jnp.zeros(3 * size.memory, jnp.float32),
        )

    def __call__(self, memory: jax.Array, latents: jax.Array, action: jax.Array) -> jax.Array:
        blocks, block, _ = self.of_memory.shape
        embedded = [embed(x) for embed, x in zip(self.embeddings, (memory, latents, action), strict=True)]
        recurrent = (self.of_memory @ memory.reshape(blocks, block, -1)).reshape(memory.shape)
        hidden = self.activate(self.of_embeddings(jnp.concatenate(embedded)) + recurrent)
        gates = self.gates @ hidden.reshape(blocks, block, -1) + self.gate_bias.reshape(blocks, -1, 1)
        reset, candidate, update = (x.reshape(memory.shape) for x in jnp.split(gates, 3, axis=1))
        return memory + jax.nn.sigmoid(update - 1) * (jnp.tanh(jax.nn.sigmoid(reset) * candidate) - memory)


@stored_as("advance", "predictor", "corrector")
class RSSM(eqx.Module):
    """A state's features are its memory and then its latents. An episode starts with a memory of zeros."""

    advance: BlockGRU
    predictor: Stack
    corrector: Stack
    size: Size = eqx.field(static=True)

    def __init__(self, size: Size, n_embedding: int, n_action: int, activation: Activation) -> None:
        self.advance = BlockGRU(size, n_action, activation)
        self.size = size
        n_logits = size.classes * size.latents
        self.predictor = Stack(size.memory, (size.width,) * min(size.layers, 2), activation, n_logits)
        self.corrector = Stack(size.memory + n_embedding, (size.width,), activation, n_logits)

    def prior(self, memory: jax.Array) -> jax.Array:
        """The probabilities of the latents before the observation is seen, `[classes, latents, ...]`."""
        return self._probabilities(self.predictor(memory))

    def posterior(self, memory: jax.Array, embedding: jax.Array) -> jax.Array:
        return self._probabilities(self.corrector(jnp.concatenate([memory, embedding])))

    def noise(self, key: jax.Array, steps: int, batch: int) -> jax.Array:
        """What `draw_latents` needs at each step."""
        return jax.random.uniform(key, (steps, self.size.latents, batch), jnp.float32)

    def fixed_noise(self, batch: int) -> jax.Array:
        """One step's, spread evenly over the latents."""
        count = self.size.latents
        return jnp.broadcast_to((jnp.arange(count, dtype=jnp.float32)[:, None] + 0.5) / count, (count, batch))

    def next_memory(self, features: jax.Array, action: jax.Array) -> jax.Array:
        return self.advance(features[: self.size.memory], features[self.size.memory :], action)

    def imagine(self, features: jax.Array, action: jax.Array, uniform: jax.Array) -> jax.Array:
        """The features one step on, with no observation."""
        memory = self.next_memory(features, action)
        return jnp.concatenate([memory, draw_latents(self.prior(memory), uniform)])

    def observe(
        self, memory: jax.Array, embeddings: jax.Array, actions: jax.Array, resets: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Features and posteriors along `[..., time, batch]`. Each action is the one taken after its observation."""

        def step(memory: jax.Array, given: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            embedding, action, reset, uniform = given
            memory = jnp.where(reset[None], 0, memory)
            posterior = self.posterior(memory, embedding)
            latents = draw_latents(posterior, uniform)
            return self.advance(memory, latents, action), (jnp.concatenate([memory, latents]), posterior)

        given = (embeddings.swapaxes(0, 1), actions.swapaxes(0, 1), resets, noise)
        features, posteriors = jax.lax.scan(step, memory, given)[1]
        return jnp.moveaxis(features, 0, -2), jnp.moveaxis(posteriors, 0, -2)

    def _probabilities(self, logits: jax.Array) -> jax.Array:
        return mixed(logits.reshape(self.size.classes, self.size.latents, *logits.shape[1:]))
