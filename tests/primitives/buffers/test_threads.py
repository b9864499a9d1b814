import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from canter import BufferStateError, PrioritizedReplayBuffer, RolloutBuffer, UniformReplayBuffer
from tests.primitives.buffers.replay_helpers import assert_numbered, host, numbered, push_numbered


@pytest.fixture(autouse=True)
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("cls", [UniformReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize(("chunk", "frame_stack"), [(1, 1), (4, 1), (4, 3)])
def test_sampling_beside_a_pushing_thread_gives_whole_steps_and_windows(new_handle, cls, chunk, frame_stack):
    buffer, twin = (cls(8, 3, 2, frame_stack=frame_stack, handle=new_handle()) for _ in range(2))
    push_numbered(buffer, 0, 8)
    done = threading.Event()

    def push():
        start = 8
        while not done.is_set():
            if chunk == 1:
                push_numbered(buffer, start, start + 1)
            else:
                buffer.push_batch(*numbered(start, start + chunk))
            start += chunk

    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push)
        try:
            for _ in range(8):
                batch = buffer.sample(2000, window=3, allow_fewer=True)
                assert_numbered(batch)
                assert (np.diff(host(batch.reward), axis=0) == 1).all()
                if cls is PrioritizedReplayBuffer:
                    assert (host(batch.indices) == host(batch.reward[0])).all()
                    buffer.update_priorities(batch.indices, batch.weights)
            twin.load_state_dict(buffer.state_dict())
            assert_numbered(twin.sample(8))
        finally:
            done.set()
        pushing.result()


def test_several_threads_push_and_no_step_is_lost_or_mixed():
    buffer = UniformReplayBuffer(4000, 3, 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: push_numbered(buffer, start, start + 1000), range(0, 4000, 1000)))
    batch = buffer.sample(1, window=4000)
    assert_numbered(batch)
    assert sorted(batch.reward.ravel()) == list(range(4000))


def test_a_pass_over_a_rollout_is_refused_once_the_next_overwrites_it(new_handle):
    rollout = RolloutBuffer(1, 3, (), (), handle=new_handle())
    step = dict.fromkeys(("obs", "action", "reward", "value", "next_value", "log_prob", "terminated"), np.ones(3))
    rollout.append(**step)
    rollout.finalize()
    batches = rollout.minibatches(1)
    assert next(batches).obs.tolist() == [1]
    rollout.reset()
    rollout.append(**step)
    with pytest.raises(BufferStateError, match="next rollout"):
        next(batches)
