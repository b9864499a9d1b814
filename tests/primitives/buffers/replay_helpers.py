import numpy as np
import torch


def host(x):
    return x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def numbered(start, stop):
    """Arguments of `push_batch` for shapes 3 and 2, in which every field tells its step's number."""
    t = np.arange(start, stop, dtype=np.float32)
    obs = t[:, None] + np.float32([0, 0.25, 0.5])
    return obs, np.stack([-t, t], axis=1), t, obs + 1, t % 3 == 0, t % 5 == 0


def push_numbered(buffer, start, stop):
    for step in zip(*numbered(start, stop), strict=True):
        buffer.push(*step)
    return buffer


def assert_numbered(batch):
    """Each entry's fields belong to one and the same step."""
    t = host(batch.reward)
    obs = t[..., None] + np.float32([0, 0.25, 0.5])
    np.testing.assert_array_equal(host(batch.obs), obs, strict=True)
    np.testing.assert_array_equal(host(batch.next_obs), obs + 1, strict=True)
    np.testing.assert_array_equal(host(batch.action), np.stack([-t, t], axis=-1), strict=True)
    np.testing.assert_array_equal(host(batch.terminated), t % 3 == 0, strict=True)
    np.testing.assert_array_equal(host(batch.truncated), t % 5 == 0, strict=True)


def drawn(buffer, field="reward", times=200, **options):
    """One field of many samples, joined on the batch axis."""
    size, axis = min(len(buffer), 64), int("window" in options)
    return np.concatenate([host(getattr(buffer.sample(size, **options), field)) for _ in range(times)], axis=axis)


def assert_same_state(a, b):
    assert a.keys() == b.keys()
    for key in a:
        np.testing.assert_array_equal(host(a[key]), host(b[key]), err_msg=key)


def stored_bytes(thing):
    """The bytes of every array that an object of ours holds, however deep."""
    found = {}

    def visit(x):
        if isinstance(x, np.ndarray | torch.Tensor):
            found[id(x)] = x.nbytes
        elif isinstance(x, list):
            for part in x:
                visit(part)
        elif type(x).__module__.startswith("canter.primitives") and hasattr(x, "__dict__"):
            visit(list(vars(x).values()))

    visit(thing)
    return sum(found.values())
