import pytest

from tests.kernels.cuda.devices import KERNEL_DEVICES, kernel_device


@pytest.fixture(params=KERNEL_DEVICES)
def device(request):
    with kernel_device(request.param) as found:
        yield found
