"""Every use of a part of JAX that is not its stable interface. A new JAX release can break only this file."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params, subjaxprs
from jax.interpreters import mlir
from jax.interpreters.partial_eval import dce_jaxpr

from canter.steps import Tree

_threads: dict[Any, int] = {}


@functools.cache
def own_cpu(threads: int, number: int) -> Any:
    """A CPU client of our own, so that the user's other JAX code keeps its threads. Each `number` has its own.

    If JAX can make none, the ordinary CPU device serves, more slowly.
    """
    # A client reads its number of threads from this variable, once, and has no argument for it.
    previous = os.environ.get("PJRT_NPROC")
    try:
        from jaxlib.xla_client import make_cpu_client

        os.environ["PJRT_NPROC"] = str(threads)
        client: Any = make_cpu_client(asynchronous=threads > 1, num_devices=1)
        _threads[device := client.devices()[0]] = threads
        return device
    except (ImportError, AttributeError, TypeError):
        return None
    finally:
        os.environ.pop("PJRT_NPROC", None)
        if previous is not None:
            os.environ["PJRT_NPROC"] = previous


def has_one_thread(device: Any) -> bool:
    return _threads.get(device) == 1


def shared_with_host(like: Any, device: Any) -> tuple[np.ndarray, jax.Array] | None:
    """A NumPy array and an array on `device` in one piece of memory, if JAX will have it so.

    What is written to the first reaches a program with no transfer. Never write while a program may be reading.
    """
    if not isinstance(device, jax.Device) or device.platform != "cpu":
        return None
    n_bytes, alignment = math.prod(like.shape) * like.dtype.itemsize, 64
    memory = np.zeros(n_bytes + alignment, np.uint8)
    host = memory[-memory.ctypes.data % alignment :][:n_bytes].view(like.dtype).reshape(like.shape)
    array = jax.device_put(host, device, may_alias=True).block_until_ready()
    return (host, array) if array.unsafe_buffer_pointer() == host.ctypes.data else None


def _multiplications(equation: Any) -> int:
    if equation.primitive not in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
        return 0
    shape, axes = equation.invars[1].aval.shape, equation.params["dimension_numbers"]
    summed = axes[0][1] if equation.primitive is jax.lax.dot_general_p else axes.rhs_spec[1:]
    return int(equation.outvars[0].aval.size * math.prod(shape[axis] for axis in summed))


def largest_product(jaxpr: Any) -> int:
    """The multiplications in a traced function's largest matrix product or convolution."""
    return max([*map(largest_product, subjaxprs(jaxpr)), *map(_multiplications, jaxpr.eqns)], default=0)


class Counts(NamedTuple):
    """A function's operations, the numbers that they compute, and the multiplications in its products."""

    operations: int = 0
    numbers: int = 0
    multiplications: int = 0


def counts_in(jaxpr: Any) -> Counts:
    """Over every turn of its loops. One of unknown length counts once."""
    parts = [Counts()]
    for equation in jaxpr.eqns:
        turns = equation.params["length"] if equation.primitive is jax.lax.scan_p else 1
        own = Counts(1, sum(getattr(x.aval, "size", 0) for x in equation.outvars), _multiplications(equation))
        inner = [*map(counts_in, jaxprs_in_params(equation.params))]
        parts += [Counts(*(turns * count for count in part)) for part in inner or [own]]
    return Counts(*map(sum, zip(*parts, strict=True)))


def inputs_read(traced: Any) -> list[bool]:
    """For each input of a traced function, whether it is computed on or returned."""
    jaxpr = traced.jaxpr
    read = {id(variable) for variables in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for variable in variables}
    return [id(variable) in read for variable in jaxpr.invars]


def pruned(traced: Any, outputs: Sequence[bool]) -> tuple[Callable[..., Any], list[bool]]:
    """A traced function with only those of its outputs, and which of its inputs it still takes."""
    jaxpr, used = dce_jaxpr(traced.jaxpr, list(outputs))
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts)), used


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unkeyed(x: jax.Array) -> jax.Array:
    """A key's words, or any other array as it is."""
    return jax.random.key_data(x) if is_key(x) else x


def keyed_like(like: Any, x: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x


def without_dead_code(traced: Any) -> Any:
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return ClosedJaxpr(jaxpr, traced.consts)


def as_one_kernel(fn: Callable[..., Any]) -> Callable[..., Any]:
    """With the mark that XLA's CPU compiler puts on a small loop. No argument may be empty, and `fn` cannot branch.

    jaxlib 0.10 aborts if nothing in such a call reads one of its arguments, as may be so once it has been simplified.
    So every result depends on every argument, by a choice that is never taken, which a barrier hides from the compiler.
    """

    def reading_all(never: jax.Array, *given: jax.Array) -> list[jax.Array]:
        firsts = (jax.lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()).astype(bool) for x in map(unkeyed, given))
        never = functools.reduce(jax.lax.bitwise_and, firsts, never)
        return [keyed_like(x, jax.lax.select(never, jax.lax.full_like(unkeyed(x), 1), unkeyed(x))) for x in fn(*given)]

    call = xla_metadata_call(reading_all, inlineable="false", xla_cpu_small_call="true")
    return lambda *given: call(*jax.lax.optimization_barrier((False, *given)))


def batched_results(fn: Callable[..., Any], in_axes: tuple[Any, ...], *arguments: Any) -> Tree:
    """For each leaf of the result, whether it has the mapped axis under `jax.vmap`."""
    found, probe = [], jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note(size: int, batched: list[Tree], results: Tree) -> tuple[Tree, Tree]:
        found.append(batched[0])
        return results, batched[0]

    shapes = jax.eval_shape(jax.vmap(lambda *given: probe(fn(*given)), in_axes), *arguments)
    return found[0] if found else jax.tree.map(lambda _: False, shapes)


def high_word(x: jax.Array, y: jax.Array) -> jax.Array:
    """The upper half of each product of integers, by long multiplication of their halves."""
    dtype, half = x.dtype, 4 * x.dtype.itemsize
    a, b = (value.view(f"uint{2 * half}") for value in jnp.broadcast_arrays(x, y))
    (a_high, a_low), (b_high, b_low) = ((value >> half, value << half >> half) for value in (a, b))
    middle = a_high * b_low + (a_low * b_low >> half)
    high = a_high * b_high + (middle >> half) + (a_low * b_high + (middle << half >> half) >> half)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        high -= jnp.where(x < 0, b, 0) + jnp.where(y < 0, a, 0)
    return high.view(dtype)


@functools.cache
def lower_mulhi_plainly() -> None:
    """Philox needs `lax.mulhi`, and jaxlib 0.10 cannot compile its own for several devices. No result changes."""
    mlir.register_lowering(jax.lax.mulhi_p, mlir.lower_fun(high_word, multiple_results=False))


def arguments_of(lowered: Any) -> tuple[Any, ...]:
    """What its text leaves out: every argument's type, and which of them it reads."""
    types = tuple(map(str, jax.tree.leaves(lowered.in_avals)))
    return lowered.in_tree, types, frozenset(lowered._lowering.compile_args["kept_var_idx"])


def holds_constants(lowered: Any) -> bool:
    """Whether it keeps large constants beside its text, as JAX 0.12 does, to pass them as hidden arguments."""
    return bool(lowered._lowering.const_args)
