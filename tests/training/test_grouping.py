"""Programs whose small operations are joined into kernels give what they gave apart, and XLA can compile them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.training.backend import fastest_for, jit_for
from tests.support import slow

pytestmark = pytest.mark.optimized
N = 32
TABLE = np.random.default_rng(0).normal(size=(300, N)).astype(np.float32)

OPERATIONS = [
    lambda x, y: x + y,
    lambda x, y: jnp.tanh(x * y) + jnp.sin(y) * jnp.exp(-jnp.abs(x)),
    lambda x, y: jnp.where(False, x, y),  # These leave an argument unread, once they are simplified.
    lambda x, y: jnp.where(jnp.zeros(N, bool) & (x > 0), y, 1.0),
    lambda x, y: jnp.concatenate([x, y])[N:],
    lambda x, y: jnp.full(N, 3.0),
    lambda x, y: jnp.outer(x, y).mean() + jnp.outer(x, y).max(axis=0) / N,
    lambda x, y: jnp.asarray(TABLE)[jnp.arange(N) * 7, ::-1][jnp.argmax(jnp.arange(N) % 5)] + y,
    lambda x, y: jnp.tanh(TABLE @ x)[:N],
    lambda x, y: jnp.sort(x) + jnp.cumsum(y) / N,
    lambda x, y: x.at[jnp.arange(3)].add(y[:3]),
    lambda x, y: jax.lax.scan(lambda total, item: (total / 2 + item, total), y[0], x)[1],
    lambda x, y: jax.lax.fori_loop(0, 3, lambda _, z: jnp.tanh(TABLE[:N] @ z / N + 1) * 2 - x, y),
    lambda x, y: jax.lax.cond(x[0] > 100, lambda: x, lambda: jax.nn.log_softmax(y)),
    lambda x, y: x + jax.random.normal(jax.random.fold_in(jax.random.key(0), (y[0] > 100).astype(int)), (N,)),
    lambda x, y: jnp.concatenate([x[:0] * 2, y]) + jnp.sum(x[:0]),
    lambda x, y: jax.nn.relu(x) + (y > 100).astype(jnp.bfloat16).astype(jnp.float32),
]


def random_program(seed):
    def program(*values):
        rng, values = np.random.default_rng(seed), list(values)
        for operation in rng.permutation(len(OPERATIONS)):
            values.append(OPERATIONS[operation](*(values[i] for i in rng.integers(len(values), size=2))))
        return [values[i] for i in rng.integers(len(values), size=8)]

    return program


@pytest.mark.parametrize("seed", [0, 1, 2, *map(slow, range(3, 12))])
def test_random_programs(seed):
    device, program = fastest_for(jax.devices("cpu")[0], 0), random_program(seed)
    grouped = jit_for(device, program).lower(*TABLE[:3])
    assert "xla_cpu_small_call" in grouped.as_text()
    np.testing.assert_allclose(grouped.compile()(*TABLE[:3]), jax.jit(program)(*TABLE[:3]), rtol=1e-4, atol=1e-4)


def test_effects_keep_their_order():
    noted = []

    def program(x):
        for _ in range(3):
            jax.debug.callback(lambda x: noted.append(float(x)), x := (x + 1) * 2 - 1, ordered=True)
        return x

    jit_for(fastest_for(jax.devices("cpu")[0], 0), program)(np.float32(0)).block_until_ready()
    jax.effects_barrier()
    assert noted == [1, 3, 7]
