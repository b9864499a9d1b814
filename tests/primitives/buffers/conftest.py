import functools

import pytest
import torch

from canter import RlHandle

_NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(
    params=[
        pytest.param(("cpu", "numpy"), id="numpy"),
        pytest.param(("cpu", "torch"), id="torch"),
        pytest.param(("cuda", "torch"), id="cuda", marks=_NEEDS_GPU),
    ]
)
def new_handle(request):
    """Makes a handle, for each place where a buffer can live."""
    device, backend = request.param
    return functools.partial(RlHandle, device, backend=backend)
