"""A gradient's norm, its clipping and a step of Adam on all of a model's arrays, as one call.

The arguments are `Settings`, then for each array the parameters, the two moments and the gradient. The results are the
norm, then those but the gradient. All are float32, and may have leading axes for a stack of models.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.kernels.xla.ffi import Buffers, define_handler
from canter.kernels.xla.ir import FLOAT, Function, Module, Value, Variable, vector
from canter.kernels.xla.loading import register, vector_lanes
from canter.kernels.xla.matrices import first_lanes


class Settings(NamedTuple):
    """`step` is minus the learning rate over the first moment's bias. `unbias` is 1 over the second's."""

    step: Any
    unbias: Any
    max_norm: Any
    decay1: Any
    rest1: Any
    decay2: Any
    rest2: Any
    eps: Any


def adam_step(settings: Settings, *models: Sequence[jax.Array]) -> tuple[Any, ...]:
    """From the leaves of the parameters, both moments and the gradient, to the norm and those of the first three."""
    lanes, arrays = vector_lanes(), [x for group in zip(*models, strict=True) for x in group]
    register(prefix := f"canter_adam_{lanes}", ("step",), functools.partial(_define, lanes=lanes))
    kept = [place for place in range(len(arrays)) if place % 4 < 3]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(), *(arrays[place].shape for place in kept)]]
    aliases = {place + 1: index + 1 for index, place in enumerate(kept)}
    call = jax.ffi.ffi_call(f"{prefix}_step", shapes, vmap_method="broadcast_all", input_output_aliases=aliases)
    norm, *results = call(jnp.array(settings, jnp.float32), *arrays)
    return norm, results[::3], results[1::3], results[2::3]


def _define(module: Module, lanes: int) -> None:
    define_handler(module, "step", functools.partial(_step, lanes))


def _step(lanes: int, code: Function, arguments: Buffers, results: Buffers) -> None:
    kind, n_models = vector(lanes), results.at(0).n_entries()

    def each_vector(model: Value, work: Callable[[list[Value], list[Value], Value | None], None]) -> None:
        for leaf in code.range(0, arguments.length / 4):
            size = arguments.at(leaf * 4 + 1).n_entries() / n_models
            read = [arguments.at(leaf * 4 + part).data + model * size for part in range(1, 5)]
            written = [results.at(leaf * 3 + part).data + model * size for part in range(1, 4)]
            position = Variable(size.like(0))
            for at in code.advance(position, size - (lanes - 1), lanes):
                work([x + at for x in read], [x + at for x in written], None)
            for at in code.advance(position, size, lanes):
                work([x + at for x in read], [x + at for x in written], first_lanes(size - at, lanes))

    def step(model: Value) -> None:
        given = arguments.at(0).data + model * len(Settings._fields)
        s = Settings(*((given + place).load(FLOAT).repeated(lanes) for place in range(len(Settings._fields))))
        squares = Variable(code.constant(kind, 0))

        def measure(read: list[Value], _: list[Value], mask: Value | None) -> None:
            gradient = read[3].load(kind, mask)
            squares.value += gradient * gradient

        each_vector(model, measure)
        (results.at(0).data + model).store(norm := squares.value.sum().sqrt())
        scale = (s.max_norm / (norm + 1e-6).repeated(lanes)).at_most(1)

        def move(read: list[Value], written: list[Value], mask: Value | None) -> None:
            parameter, first, second, gradient = (x.load(kind, mask) for x in read)
            gradient *= scale
            first = first.times_plus(s.decay1, gradient * s.rest1)
            second = second.times_plus(s.decay2, gradient * gradient * s.rest2)
            parameter = (first / ((second * s.unbias).sqrt() + s.eps)).times_plus(s.step, parameter)
            for place, value in zip(written, (parameter, first, second), strict=True):
                place.store(value, mask)

        each_vector(model, move)

    for model in code.range(0, n_models):
        step(model)
