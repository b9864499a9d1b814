"""A small MLP as one CPU kernel forward and one backward, where XLA would run each product and sum on its own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from canter.kernels.xla.loading import register, vector_lanes
from canter.kernels.xla.mlp import ACTIVATIONS, BLOCK, define_mlp
from canter.kernels.xla.one_core import on_one_core

_FEW_ROWS, _LARGEST_FOR_FEW_ROWS = 32, 128 * 128
_PLAIN: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "tanh": (jnp.tanh, lambda dy, y: dy * (1 - y * y)),
    "relu": (jax.nn.relu, lambda dy, y: jnp.where(y > 0, dy, 0)),
}


def is_fusable(activation: Any, x: jax.Array, parameters: Sequence[jax.Array]) -> bool:
    """`x` is `[rows, n_in]`, and `parameters` are each layer's weight and then its bias."""
    if not (on_one_core.value and isinstance(activation, str) and activation in ACTIVATIONS):
        return False
    # The kernels trust their buffers' shapes, so a mismatch is left for the plain version to refuse.
    widths = itertools.pairwise([x.shape[1], *(bias.size for bias in parameters[1::2])])
    fits = [p.shape for p in parameters] == [shape for n_in, n_out in widths for shape in ((n_out, n_in), (n_out,))]
    # A call may transpose the weights, which a few rows do not repay.
    pays = len(x) >= _FEW_ROWS or max(p.size for p in parameters) <= _LARGEST_FOR_FEW_ROWS
    return fits and pays and all(p.dtype == jnp.float32 and p.size for p in (x, *parameters)) and vector_lanes() > 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused_mlp(activation: str, x: jax.Array, *parameters: jax.Array) -> jax.Array:
    """`[rows, n_out]`, for arguments that are fusable."""
    return _forward(activation, False, x, *parameters)[-1]


def _remembering(activation: str, *given: Any) -> tuple[jax.Array, Any]:
    x, *parameters = (argument.value for argument in given)
    *hidden, y = _forward(activation, True, x, *parameters)
    layers = [array for pair in zip([x, *hidden], parameters[::2], strict=True) for array in pair]
    # Only their structure passes on which gradients are wanted, since flags would be traced.
    wanted = [() if flag else None for flag in (given[0].perturbed, any(p.perturbed for p in given[1:]))]
    return y, (layers, wanted)


def _gradients(activation: str, remembered: Any, dy: Any) -> tuple[jax.Array | None, ...]:
    layers, (of_x, of_parameters) = remembered
    if isinstance(dy, jax.custom_derivatives.SymbolicZero):
        return (None,) * (1 + len(layers))
    dx, *rest = _backward(activation, of_x is not None, of_parameters is not None, dy, *layers)
    return None if of_x is None else dx, *(rest or itertools.repeat(None, len(layers)))


fused_mlp.defvjp(_remembering, _gradients, symbolic_zeros=True)


def _forward(activation: str, keeps_hidden: bool, x: jax.Array, *parameters: jax.Array) -> list[jax.Array]:
    """The outputs of every layer, or of the last alone."""
    first = 0 if keeps_hidden else -1

    def kernel(x: jax.Array, *parameters: jax.Array) -> list[jax.Array]:
        hidden = [(len(x) if keeps_hidden else BLOCK, len(bias)) for bias in parameters[1:-1:2]]
        scratch, transposes = (sum(weight.size for weight in parameters[::2]),), jnp.zeros(0, jnp.float32)
        if len(x) < _FEW_ROWS:  # As a call of its own, XLA can move it out of a rollout's loop.
            scratch, (transposes,) = (0,), _call(activation, "transposes", [scratch], *parameters[::2])
        shapes = [scratch, *hidden, (len(x), len(parameters[-1]))]
        return _call(activation, "forward", shapes, transposes, x, *parameters)[1:][first:]

    def plain(x: jax.Array, *parameters: jax.Array) -> list[jax.Array]:
        outputs = []
        for index in range(0, len(parameters), 2):
            x = x @ parameters[index].T + parameters[index + 1][None]
            outputs.append(x := _PLAIN[activation][0](x) if index + 2 < len(parameters) else x)
        return outputs[first:]

    return _transformable(kernel, plain, weight=1)(x, *parameters)


def _backward(activation: str, of_x: bool, of_parameters: bool, dy: jax.Array, *layers: jax.Array) -> list[jax.Array]:
    """`layers` are each layer's inputs and then its weight."""

    def kernel(dy: jax.Array, *layers: jax.Array) -> list[jax.Array]:
        scratch = 2 * BLOCK + 1, max(size for weight in layers[1::2] for size in weight.shape)
        shapes = [shape for weight in layers[1::2] for shape in (weight.shape, weight.shape[:1]) if of_parameters]
        return _call(activation, "backward", [scratch, (len(dy), layers[0].shape[1] * of_x), *shapes], dy, *layers)[1:]

    def plain(dy: jax.Array, *layers: jax.Array) -> list[jax.Array]:
        gradients: list[jax.Array] = []
        for index in reversed(range(0, len(layers), 2)):
            inputs, weight = layers[index : index + 2]
            gradients[:0] = [dy.T @ inputs, dy.sum(axis=0)] if of_parameters else []
            dy = _PLAIN[activation][1](dy @ weight, inputs) if index else dy @ weight
        return [dy if of_x else dy[:, :0], *gradients]

    return _transformable(kernel, plain, weight=2)(dy, *layers)


def _call(activation: str, handler: str, shapes: list[Any], *arguments: jax.Array) -> list[jax.Array]:
    lanes = vector_lanes()
    prefix = f"canter_mlp_{activation}_{lanes}"
    register(
        prefix, ("transposes", "forward", "backward"), functools.partial(define_mlp, activation=activation, lanes=lanes)
    )
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(f"{prefix}_{handler}", results, vmap_method="broadcast_all")(*arguments))


def _transformable(kernel: Callable[..., Any], plain: Callable[..., Any], weight: int) -> Callable[..., Any]:
    """`kernel`, but `plain` under a derivative, or a `vmap` in which all share the argument at `weight`."""
    mappable = jax.custom_batching.custom_vmap(kernel)

    @mappable.def_vmap
    def mapped(size: int, batched: list[bool], *arguments: jax.Array) -> tuple[Any, Any]:
        results = jax.vmap(kernel if batched[weight] else plain, [0 if x else None for x in batched])(*arguments)
        return results, [True] * len(results)

    differentiable = jax.custom_jvp(lambda *arguments: mappable(*arguments))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return differentiable
