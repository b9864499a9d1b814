import jax.numpy as jnp
import numpy as np
import pytest

from canter.training.jax_internals import high_word
from tests.support import run_python


@pytest.mark.extended
def test_four_devices_share_the_work_and_give_the_result_of_one(tmp_path):
    run_python(f"""
import jax, pathlib
jax.config.update("jax_num_cpu_devices", 4)
from tests.training.on_several_devices import CASES, check
for name in CASES:
    check(name, pathlib.Path({str(tmp_path)!r}))
""")


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.int8])
def test_the_high_word_is_that_of_pythons_product(dtype):
    limits = np.iinfo(dtype)
    drawn = np.random.default_rng(0).integers(limits.min, limits.max, 30)
    values = np.array([limits.min, limits.max, 0, 1, *drawn], dtype)
    expected = [[x * y >> limits.bits for y in values.tolist()] for x in values.tolist()]
    assert high_word(jnp.asarray(values[:, None]), jnp.asarray(values[None])).tolist() == expected
