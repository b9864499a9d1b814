"""Rewriting a traced program so that each run of small operations is one CPU kernel.

XLA spends longer in starting such an operation than in computing it, and once many are ready it hands some to another
thread. It compiles a small loop whole for that reason, and this marks other code to be compiled in the same way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun, jaxprs_in_params

from canter.envs.adapters.mjx_stepping import PHYSICS
from canter.training.jax_internals import as_one_kernel, without_dead_code

_SMALL, _FEWEST = 1024, 3
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}
# What is cheap if its result is small. Anything unknown is left alone, since such a kernel cannot call a library.
_PICKS = {"dynamic_slice", "gather", "slice"}
_PLAIN = _PICKS | set(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    convert_element_type copy cos div dynamic_update_slice eq erf erf_inv exp expm1 floor ge gt integer_pow iota
    is_finite le log log1p logistic lt max min mul ne neg nextafter not or pad pow random_bits random_fold_in
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin split sqrt square squeeze stack
    stop_gradient sub tanh transpose unstack xor
    """.split()  # noqa: SIM905
)


def in_few_kernels(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for `jax.jit` to trace. It can no longer be mapped or differentiated."""

    @functools.wraps(fn)
    def grouped(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
        results = jaxpr_as_fun(_grouped(without_dead_code(traced)))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return grouped


def _grouped(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Small operations are put off until another needs one of them. The others keep their order."""
    parts: list[list[Any]] = [[]]
    waiting: set[Var] = set()
    for equation in traced.jaxpr.eqns:
        if _is_small(equation):
            parts[-1].append(equation)
            waiting.update(equation.outvars)
            continue
        # A physics step runs faster, and compiles sooner, as XLA fuses it.
        key = None if equation.params.get("name") == PHYSICS else _BODIES.get(equation.primitive.name)
        if key and not all(map(_is_small, equation.params[key].eqns)):  # XLA would take that loop whole.
            equation = equation.replace(params=equation.params | {key: _grouped(equation.params[key])})
        if waiting.isdisjoint(_variables(equation.invars)):
            parts.insert(-1, [equation])
        else:
            parts += [[equation], []]
            waiting.clear()
    equations: list[Any] = []
    needed = set(_variables(traced.jaxpr.outvars))
    for part in reversed(parts):
        part = _joined(part, needed, traced.jaxpr) if len(part) >= _FEWEST else part
        needed.update(x for equation in part for x in _variables(equation.invars))
        equations[:0] = part
    return ClosedJaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)


def _joined(equations: list[Any], needed: set[Var], whole: Jaxpr) -> list[Any]:
    made = dict.fromkeys(x for equation in equations for x in equation.outvars)
    inputs = list(dict.fromkeys(x for equation in equations for x in _variables(equation.invars) if x not in made))
    if not inputs:
        return equations
    outputs = [x for x in made if x in needed]
    part = Jaxpr((), inputs, outputs, equations, debug_info=whole.debug_info.with_unknown_names())
    barrier, call = jax.make_jaxpr(as_one_kernel(jaxpr_as_fun(ClosedJaxpr(part, ()))))(*(x.aval for x in inputs)).eqns
    return [barrier.replace(invars=[barrier.invars[0], *inputs]), call.replace(outvars=outputs)]


def _is_small(equation: Any) -> bool:
    name = equation.primitive.name
    if not all(getattr(x.aval, "size", 0) for x in equation.invars):
        return False
    if name in _CALLS:
        return not equation.effects and all(_is_small(e) for x in jaxprs_in_params(equation.params) for e in x.eqns)
    measured = equation.outvars if name in _PICKS else [*equation.invars, *equation.outvars]
    return name in _PLAIN and all(x.aval.size <= _SMALL for x in measured)


def _variables(atoms: Any) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]
