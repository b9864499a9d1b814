import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from canter import InvalidHyperparameter, RlHandle, arrays
from canter.arrays import Operands

each_framework = pytest.mark.parametrize(
    "convert", [np.asarray, torch.from_numpy, jnp.asarray], ids=["np", "pt", "jax"]
)


def test_numpy_and_lists_join_either_framework_but_those_never_mix():
    assert arrays.framework_of([1], None, np.ones(1)) == "numpy"
    assert arrays.framework_of(np.ones(1), torch.ones(1)) == "torch"
    assert arrays.framework_of([1], jnp.ones(1)) == "jax"
    with pytest.raises(InvalidHyperparameter, match="both PyTorch tensors and JAX arrays"):
        arrays.framework_of(torch.ones(1), jnp.ones(1))


@each_framework
def test_half_precision_is_worked_on_in_float32_and_given_back(convert):
    half, single = convert(np.ones(2, np.float16)), convert(np.ones(2, np.float32))
    operands = Operands(half, convert(np.ones(2, np.int32)))
    worked = operands.real(half) * operands.coefficient(np.float64(0.5))
    assert worked.dtype == single.dtype == Operands(half, single).dtype
    assert operands.result(worked).dtype == half.dtype


def test_host_arrays_move_to_the_accelerator_whichever_comes_first():
    operands = Operands(torch.ones(2), torch.ones(2, device="meta"))
    assert operands.real(torch.ones(2)).is_meta
    assert operands.flag(np.ones(2)[::-1]).is_meta


def test_only_values_on_the_host_are_readable():
    assert all(map(arrays.is_readable, (np.ones(1), torch.ones(1), jax.device_put(1.0, jax.devices("cpu")[0]))))
    seen = [arrays.is_readable(torch.ones(1, device="meta"))]
    for transform, x in ((jax.jit, jnp.ones(1)), (torch.vmap, torch.ones(1))):
        transform(lambda x: seen.append(arrays.is_readable(x)) or x)(x)
    assert seen == [False] * 3


def test_clamp_has_gradient_one_at_its_bounds_in_both_frameworks():
    x = np.float32([-2, -1, 0, 1, 2])
    for grad, convert in ((jax.grad, jnp.asarray), (torch.func.grad, torch.from_numpy)):
        assert grad(lambda x: arrays.clamp(x, -1.0, 1.0).sum())(convert(x)).tolist() == [0, 1, 1, 1, 0]


@each_framework
def test_extreme_inputs_stay_finite(convert):
    x = convert(np.float32([[1e4, 0], [-1e4, -1e4]]))
    np.testing.assert_allclose(arrays.log_softmax(x), [[0, -1e4], [-np.log(2)] * 2], rtol=1e-6)
    np.testing.assert_allclose(arrays.softplus(x), [[1e4, np.log(2)], [0, 0]], rtol=1e-6)


@each_framework
def test_pick_ignores_the_other_columns(convert):
    values = convert(np.float32([[1, np.nan], [-np.inf, 4]]))
    assert arrays.pick(values, convert(np.int32([0, 1]))).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("convert", "rng"),
    [
        (np.asarray, np.random.default_rng),
        (np.asarray, lambda seed: RlHandle(seed=seed, backend="torch")),
        (torch.from_numpy, lambda seed: RlHandle(seed=seed)),
        (torch.from_numpy, lambda seed: torch.Generator().manual_seed(seed)),
        (jnp.asarray, jax.random.key),
    ],
)
def test_draws_are_seeded_and_like_their_model(convert, rng):
    like = convert(np.zeros(10_000, np.float32))
    first, again, other = (arrays.draw("normal", rng(seed), like) for seed in (0, 0, 1))
    assert (type(first), first.dtype, first.shape) == (type(like), like.dtype, like.shape)
    assert first.tolist() == again.tolist() != other.tolist()
    assert float(first.std()) == pytest.approx(1, abs=0.05)
    assert float(arrays.draw("uniform", rng(0), like).mean()) == pytest.approx(0.5, abs=0.02)


def test_an_unsuitable_rng_is_refused():
    with pytest.raises(InvalidHyperparameter, match="got int"):
        arrays.draw("normal", 0, np.zeros(1))
    with pytest.raises(InvalidHyperparameter, match="must be a JAX key"):
        jax.jit(lambda x: arrays.draw("normal", RlHandle(), x))(1.0)


def test_a_record_crosses_jit_and_neither_unpacks_nor_changes():
    @arrays.record
    class Result:
        x: arrays.Array

    result = jax.jit(lambda x: Result(arrays.namespace(x).abs(x)))(-2.0)
    assert result.x == 2
    with pytest.raises(TypeError):
        iter(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.x = 0


def test_using_torch_imports_neither_jax_nor_the_gpu_kernels():
    script = """
import sys, torch, canter
x, flags = torch.zeros(3, 2, requires_grad=True), torch.zeros(3, 2, dtype=torch.bool)
canter.compute_gae(x, x, x, flags, normalize=True)
canter.compute_vtrace(x, x, x, x, flags, gamma=torch.tensor(0.9))
canter.ppo_loss(x, x, x, x, x, x).total.backward()
canter.sac_critic_loss(x, x, x, x, flags).loss.backward()
canter.grpo_loss(x, x, canter.group_advantages(x)[:, 0], ~flags).total.backward()
rollout, row = canter.RolloutBuffer(1, 3, 2, 2, handle=canter.RlHandle(backend="torch")), x[:, 0]
rollout.append(obs=x, action=x, reward=row, value=row, next_value=row, log_prob=row, terminated=row)
rollout.finalize()
print([name for name in ("jax", "jaxlib", "canter.kernels.cuda.launching") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout.strip() == b"[]"


def test_a_record_crosses_jit_before_any_call_has_seen_a_jax_array():
    code = (
        "import canter, jax; b = canter.UniformReplayBuffer(2, 1, ()); b.push([0], 0, 3.0, [1], False);"
        "assert jax.jit(lambda batch: batch.reward.sum())(b.sample(1)) == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
