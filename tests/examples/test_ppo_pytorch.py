import pytest
import torch

from examples.ppo_pytorch import train
from tests.kernels.cuda.devices import NEEDS_GPU


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_it_learns_cartpole(device):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert train(iterations=20, device=device) > 100  # Random play gets about 22.
    finally:
        torch.set_num_threads(threads)
