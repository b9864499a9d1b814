"""Every `state_dict` comes back through `torch.save` and `torch.load`, at their defaults."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import canter
from tests.primitives.buffers.replay_helpers import numbered

RELEASED = Path(__file__).with_name("state_dicts_0.1.0.pt")
"""`torch.save` of `{(name, backend): used(name, backend).state_dict()}` by that release."""
ROLLOUT = ("obs", "action", "reward", "value", "next_value", "log_prob", "terminated")


def roll(rollout, x):
    rollout.append(**dict.fromkeys(ROLLOUT, x[2]))
    rollout.finalize()
    rollout.reset()


def replay(buffer, x):
    buffer.push_batch(*x)
    return buffer.sample(2).obs


# How to make each, and a use whose result depends on its state.
CLASSES = {
    "RlHandle": (lambda h: h, lambda h, x: canter.OrnsteinUhlenbeck(2).sample(h)),
    "RunningStats": (lambda h: canter.RunningStats(3), lambda s, x: s.update(x[0]) or s.var),
    "ObservationNormalizer": (lambda h: canter.ObservationNormalizer(3), lambda n, x: n(x[0])),
    "RewardNormalizer": (lambda h: canter.RewardNormalizer(2), lambda n, x: n(x[2], x[4])),
    "UniformReplayBuffer": (lambda h: canter.UniformReplayBuffer(9, 3, 2, frame_stack=3, handle=h), replay),
    "PrioritizedReplayBuffer": (lambda h: canter.PrioritizedReplayBuffer(5, 3, 2, handle=h), replay),
    "NStepBuffer": (
        lambda h: canter.NStepBuffer(3, n_envs=2),
        lambda b, x: [vars(t) for t in b.push({"a": (x[0], x[1])}, x[1], x[2], {"a": (x[3], x[1])}, [False] * 2)],
    ),
    "RolloutBuffer": (
        lambda h: canter.RolloutBuffer(1, 2, (), (), handle=h),
        lambda r, x: (r.batch.returns * 1, roll(r, x))[0],
    ),
}
every_class = pytest.mark.parametrize("name", CLASSES)
either_backend = pytest.mark.parametrize("backend", ["numpy", "torch"])


def new(name, backend):
    return CLASSES[name][0](canter.RlHandle(backend=backend))


def use(name, backend, thing, t):
    steps = numbered(2 * t, 2 * t + 2)
    return CLASSES[name][1](thing, [torch.tensor(x) for x in steps] if backend == "torch" else steps)


def used(name, backend):
    thing = new(name, backend)
    for t in range(4):
        use(name, backend, thing, t)
    return thing


def assert_goes_on_alike(name, backend, state):
    """The reprs tell the frameworks and dtypes too."""
    loaded = new(name, backend)
    loaded.load_state_dict(state)
    found, expected, fresh = (repr(use(name, backend, x, 4)) for x in (loaded, used(name, backend), new(name, backend)))
    assert found == expected != fresh


def through_torch(state):
    torch.save({"nested": state}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["nested"]


def test_these_are_all_the_classes():
    assert set(CLASSES) == {name for name in canter.__all__ if hasattr(getattr(canter, name), "state_dict")}


@every_class
@either_backend
def test_torch_loads_it_by_default(name, backend):
    through_torch(new(name, backend).state_dict())
    assert_goes_on_alike(name, backend, through_torch(used(name, backend).state_dict()))


@every_class
@either_backend
def test_what_the_first_release_saved_loads(name, backend):
    assert_goes_on_alike(name, backend, torch.load(RELEASED, weights_only=False)[name, backend])


@every_class
def test_a_pickle_needs_neither_torch_nor_canter(name):
    pickled = pickle.dumps(used(name, "numpy").state_dict())
    assert b"torch" not in pickled and b"canter" not in pickled
    assert_goes_on_alike(name, "numpy", pickle.loads(pickled))


@pytest.mark.parametrize("name", ["PrioritizedReplayBuffer", "RewardNormalizer"])
def test_it_is_still_numpy_to_other_writers(name, tmp_path):
    state = used(name, "numpy").state_dict()
    np.savez(tmp_path / "state.npz", **state)
    assert_goes_on_alike(name, "numpy", np.load(tmp_path / "state.npz"))
    assert_goes_on_alike(name, "numpy", safetensors.numpy.load(safetensors.numpy.save(state)))


@either_backend
def test_views_are_saved_too(backend):
    buffer = canter.PrioritizedReplayBuffer(5, 3, 2, handle=canter.RlHandle(backend=backend))
    buffer.push_batch(*numbered(0, 2))
    assert through_torch(buffer.state_dict(copy=False))["rows"].shape == (2, 42)


def test_pending_steps_with_text():
    saved, loaded, obs = canter.NStepBuffer(2), canter.NStepBuffer(2), {"mission": "go", "id": np.uint16(7)}
    saved.push(obs, 0, 1.0, obs, False)
    loaded.load_state_dict(through_torch(saved.state_dict()))
    assert repr(loaded.flush()) == repr(saved.flush())
