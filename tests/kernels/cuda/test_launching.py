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
scan = pytest.importorskip("canter.kernels.cuda.scan")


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
    events, current = [], [0]

    @contextlib.contextmanager
    def switch(device):
        events.append(device.index)
        current.append(device.index)
        yield
        current.pop()
        events.append("back")

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    for index in (0, 1):
        launching.launch({(1,): lambda: events.append("launch")}, (1,), torch.device("cuda", index))
    assert events == ["launch", 1, "launch", "back"]


def test_cuda_tensors_need_triton_and_cpu_tensors_the_interpreter(monkeypatch):
    monkeypatch.setattr(cuda, "triton_runs_on", lambda _: True)
    assert cuda.launches_on(mock.Mock(is_cuda=True))
    with kernel_device("interpreter"):
        assert cuda.launches_on(torch.ones(1))
    assert not cuda.launches_on(torch.ones(1))
    monkeypatch.setattr(cuda, "triton_runs_on", lambda _: False)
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


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_a_pipelined_scan_fits_the_shared_memory_that_it_asks_for(monkeypatch, estimator):
    monkeypatch.setattr(cuda, "launches_on", lambda _: True)
    monkeypatch.setattr(scan, "_shared_memory", lambda _: scan._PIPELINE_BYTES)
    monkeypatch.setattr(scan, "_launchers", scan._launchers.__wrapped__)
    x = torch.empty(2048, 4096, device="meta")
    (launch,) = launching.plan(lambda: estimator(*[x] * (estimator.n_reals + 2)))
    assert launch.constants["STAGES"] > 1
    assert ptx.compile_launch(launch, 90).metadata.shared <= scan._PIPELINE_BYTES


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
@pytest.mark.parametrize("shape", [(128, 4096), (2047, 4112), (2049, 4099), (2048, 64), (10**6, 1)], ids=str)
def test_full_sizes_match_the_cpu_on_the_last_gpu(estimator, shape):
    inputs, device = estimator.inputs(shape, end_rate=0.002), f"cuda:{torch.cuda.device_count() - 1}"
    found = estimator(*(torch.from_numpy(x).to(device) for x in inputs))
    assert {x.device for x in found} == {torch.device(device)}
    assert_close([x.cpu().numpy() for x in found], estimator(*(x.astype(np.float64) for x in inputs)))


def test_only_aligned_repeats_skip_the_dispatch(monkeypatch):
    monkeypatch.setattr(launching.triton.runtime, "driver", mock.Mock())
    kernel, x = mock.MagicMock(arg_names=["x", "A", "B"]), torch.ones(8)
    dispatch = kernel[0]
    compiled, launcher = dispatch.return_value[0], launching.Launcher(kernel, (3,), x.device, B=2, num_warps=8, A=1)
    for tensor, counts in [(x[1:], (1, 0)), (x, (2, 0)), (x[1:], (3, 0)), (x[4:], (3, 1))]:
        launcher(((x, tensor),))
        assert (dispatch.call_count, compiled.call_count) == counts
    assert compiled.call_args.args == ((x.data_ptr(), x[4:].data_ptr()), 1, 2)


@needs_gpu
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_repeated_calls_of_one_shape_may_differ_in_all_else(estimator):
    def placed(x, offset):
        return torch.from_numpy(np.append(x.flat[:offset], x)).cuda()[offset:].view(x.shape)

    cases = [(np.float32, 0, 0.9), (np.float32, 0, 1.0), (np.float32, 1, 0.5), (np.float64, 0, 0.9)]
    for dtype, offset, gamma in cases * 2:
        inputs = estimator.inputs((20, 32), dtype)
        found = estimator(*(placed(x, offset) for x in inputs), gamma=gamma)
        assert_close([x.cpu().numpy() for x in found], estimator.expected(*inputs, gamma=gamma), dtype)
    found = estimator(*(placed(x, 0) for x in inputs[:-1]))
    assert_close([x.cpu().numpy() for x in found], estimator(*inputs[:-1]), dtype)


@needs_gpu
def test_a_repeated_call_follows_the_stream_into_a_cuda_graph():
    rewards, flags = torch.zeros(8, 16, device="cuda"), torch.zeros(8, 16, dtype=torch.bool, device="cuda")
    canter.compute_returns(rewards, flags)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        returns = canter.compute_returns(rewards, flags, gamma=1.0)
    rewards += 1
    graph.replay()
    assert returns[:, 0].tolist() == [8, 7, 6, 5, 4, 3, 2, 1]
