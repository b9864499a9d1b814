"""What the interpreter cannot show: the device of a launch, and that each specialisation compiles."""

import contextlib
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.kernels import cuda
from tests.kernels.cuda.devices import NEEDS_GPU, kernel_device
from tests.primitives.reference import ESTIMATORS, assert_close

launching = pytest.importorskip("canter.kernels.cuda.launching")
ptx = pytest.importorskip("canter.kernels.ptx")


def needs_gpu(test):
    return NEEDS_GPU[0](NEEDS_GPU[1](test))


def use_every_kernel(device, shape, dtype):
    x, flags = torch.ones(shape, dtype=dtype, device=device), torch.zeros(shape, dtype=torch.bool, device=device)
    for estimator in ESTIMATORS:
        estimator(*[x] * estimator.n_reals, flags)
    canter.td_error(x, x, x, flags, gamma=x)
    canter.sac_critic_loss(x, x, x, x, flags, alpha=x[0, 0])
    canter.normalize_advantages(x, mask=flags)
    canter.ppo_loss(x.clone().requires_grad_(), x, x, x, x, x).total.backward()
    canter.kernels.cuda.elementwise.per_is_weight(x[0], 0.4)


def fill(rollout, step):
    scalars = dict.fromkeys(["reward", "value", "next_value", "log_prob", "terminated"], step)
    while not rollout.is_full:
        rollout.append(obs=step, action=step, **scalars)
    rollout.finalize(normalize=True)


def test_a_launch_goes_to_the_device_of_its_tensors(monkeypatch):
    events = []

    @contextlib.contextmanager
    def switch(device):
        events.append(device.index)
        yield
        events.append("back")

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", switch)
    for index in (0, 1):
        launching.launch({(1,): lambda: events.append("launch")}, (1,), torch.device("cuda", index))
    assert events == ["launch", 1, "launch", "back"]


def test_cuda_tensors_need_triton_and_cpu_tensors_the_interpreter(monkeypatch):
    assert cuda.launches_on(mock.Mock(is_cuda=True))
    with kernel_device("interpreter"):
        assert cuda.launches_on(torch.ones(1))
    assert not cuda.launches_on(torch.ones(1))
    monkeypatch.setattr(cuda, "has_triton", lambda: False)
    assert not cuda.launches_on(mock.Mock(is_cuda=True))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1), torch.float32), ((10**6 + 1, 1), torch.float64), ((2**16, 2**15 + 32), torch.float32)],
    ids=["sizes of one", "long float64", "past 32 bits"],
)
def test_unusual_launches_compile_and_read_nothing_back(monkeypatch, shape, dtype):
    """Triton turns an integer argument of 1 into a constant. A meta tensor raises if its values are asked for."""
    monkeypatch.setattr(cuda, "launches_on", lambda _: True)
    launches = launching.plan(lambda: use_every_kernel("meta", shape, dtype))
    assert len({launch.kernel for launch in launches}) >= 10
    for launch in launches:
        compiled = ptx.compile_launch(launch, 75)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 64 * 1024  # What a Turing GPU has.
        if dtype == torch.float64:
            assert "f32" not in compiled.asm["ttir"]


def test_an_append_of_mixed_dtypes_compiles():
    with kernel_device("interpreter") as device:
        pixel = gymnasium.spaces.Box(0, 255, (), np.uint8)
        rollout = canter.RolloutBuffer(
            1, 1, pixel, gymnasium.spaces.Discrete(2), handle=canter.RlHandle(backend="torch")
        )
        fill(rollout, torch.ones(1, dtype=torch.float16))
    assert ptx.compile_launch(device.calls[0], 80).asm["cubin"]


@needs_gpu
def test_nothing_waits_for_the_gpu():
    rollout, step = canter.RolloutBuffer(4, 3, (), (), handle=canter.RlHandle("cuda")), torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        use_every_kernel("cuda", (300, 50), torch.float32)
        fill(rollout, step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rollout.batch.valid.all()


@needs_gpu
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("shape", [(128, 4096), (2049, 4099), (2048, 64), (10**6, 1)], ids=str)
def test_full_sizes_match_the_cpu_on_the_last_gpu(estimator, shape):
    inputs, device = estimator.inputs(shape, end_rate=0.002), f"cuda:{torch.cuda.device_count() - 1}"
    found = estimator(*(torch.from_numpy(x).to(device) for x in inputs))
    assert {x.device for x in found} == {torch.device(device)}
    assert_close([x.cpu().numpy() for x in found], estimator(*(x.astype(np.float64) for x in inputs)))
