import importlib.util
import pkgutil

import pytest

from canter import InvalidHyperparameter, RlError
from canter.kernels import cuda
from canter.ptx_kernels import KERNELS, ptx

pytest.importorskip("triton")


@pytest.mark.parametrize("sm", [75, 90, 100])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_compiles_to_ptx_and_a_cubin(name, sm):
    from canter.kernels.ptx import compile_kernel

    assert f".entry {name}_kernel(" in ptx(name, sm)
    assert f".target sm_{sm}" in ptx(name, sm)
    assert compile_kernel(name, sm).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("sm", [80, 86, 87, 89])
def test_the_architectures_between_compile_too(sm):
    assert f".target sm_{sm}" in ptx("td_error", sm=sm)


def test_every_kernel_in_the_library_is_listed():
    modules = [
        importlib.import_module(found.name) for found in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")
    ]
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert defined == {f"{name}_kernel" for name in KERNELS}


def test_an_unknown_name_or_architecture_is_refused():
    with pytest.raises(InvalidHyperparameter, match="Did you mean 'vtrace'"):
        ptx("v_trace")
    with pytest.raises(InvalidHyperparameter, match="sm must be one of 75"):
        ptx("gae", sm=70)


def test_missing_triton_gives_one_line_with_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RlError, match=r'^[^\n]*pip install "\.\[torch\]"$'):
        ptx("gae")
