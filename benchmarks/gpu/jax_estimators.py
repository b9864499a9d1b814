"""The estimators as the Trainer runs them: their array formulas, compiled by XLA."""

from functools import partial

import jax
import numpy as np

import canter
from benchmarks.estimators import ESTIMATORS, Shape, bytes_moved, label, trajectory
from benchmarks.gpu.primitives import LARGEST, OTHER_SHAPES, TINY, USUAL, check_against_float64
from benchmarks.gpu.rows import Rows, Values
from benchmarks.gpu.timing import beside_a_copy, microseconds


def estimator_row(rows: Rows, name: str, shape: Shape) -> Values:
    device, arrays = jax.local_devices(backend=rows.device)[0], trajectory(shape, ESTIMATORS[name][0])
    ours = partial(jax.jit(getattr(canter, f"compute_{name}")), *jax.device_put(arrays, device))
    check_against_float64(name, arrays, jax.device_get(ours()))
    source = jax.device_put(np.random.default_rng(0).random(bytes_moved(name, shape) // 8, np.float32), device)
    calls = {"ours": ours, "copy": partial(jax.jit(jax.numpy.negative), source)}
    return beside_a_copy(microseconds(calls, jax.block_until_ready, 1 if rows.tiny else 50), bytes_moved(name, shape))


def jax_estimators(rows: Rows) -> None:
    cases = [
        (name, shape) for shape in ([TINY] if rows.tiny else [USUAL, LARGEST, *OTHER_SHAPES]) for name in ESTIMATORS
    ]
    rows.measure({f"{name}, {label(shape)}": partial(estimator_row, rows, name, shape) for name, shape in cases})
