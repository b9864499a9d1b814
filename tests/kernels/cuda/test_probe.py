"""Triton where it is installed and cannot run. Its own driver is started, with only the card made up."""

import shutil
from unittest import mock

import pytest
import torch

from canter.kernels import cuda
from tests.kernels.cuda.devices import NEEDS_GPU
from tests.support import run_python

triton = pytest.importorskip("triton")
driver = pytest.importorskip("triton.backends.nvidia.driver")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PATH": ""}, "Failed to find C compiler"),
        ({"CC": shutil.which("false")}, "CalledProcessError"),
        ({}, "libcuda"),
    ],
    ids=["no compiler", "a build that fails", "no libcuda"],
)
def test_tensors_go_to_the_formula_with_one_warning(variables, cause, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    for name, value in (variables | {"TRITON_CACHE_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("_active", "_default"):
        monkeypatch.setattr(triton.runtime.driver, name, None)
    monkeypatch.setattr(driver, "library_dirs", list if variables else driver.libcuda_dirs.__wrapped__)
    if not variables:
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
        monkeypatch.setattr(driver.subprocess, "check_output", lambda _: b"")
    tensor = mock.Mock(is_cuda=True)
    with pytest.warns(UserWarning, match=f"Triton cannot run on .* It gave .*{cause}") as said:
        assert not cuda.launches_on(tensor)
        assert not cuda.launches_on(tensor)
    assert len(said) == 1


def test_the_probe_compiles():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from canter.kernels.cuda.probe import trial_launch

    assert triton.compile(ASTSource(trial_launch, {"out": "*fp32"}), target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize("has_compiler", [pytest.param(x, marks=NEEDS_GPU) for x in (True, False)])
def test_a_real_card_gives_the_right_result_with_or_without_a_compiler(has_compiler, monkeypatch, tmp_path):
    if not has_compiler:
        monkeypatch.setenv("CC", str(tmp_path / "missing"))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run_python(f"""
import torch, canter
from canter.kernels import cuda
ones = torch.ones(2, 1, device="cuda")
gae = canter.compute_gae(ones, 0 * ones, 0 * ones, ones == 0, ones == 0, gamma=0.5, lam=1.0)
assert gae[0].ravel().tolist() == [1.5, 1.0]
assert cuda.launches_on(ones) is {has_compiler}
""")
