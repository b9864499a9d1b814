"""Running a simulator's code without letting it change the simulator."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LARGE_BYTES = 2**22
_LONG = 64  # A longer list is a record that only grows, and to copy its items would cost more in every step.


@contextlib.contextmanager
def on_scratch_copies(root: Any, is_stateful: Callable[[Any], bool], n_envs: int) -> Iterator[None]:
    """In the block, the attributes of `root`, and of stateful objects that it leads to, are copies.

    Afterwards the originals are back. They are never written to, since one may be a view of a sensor's cache, whose
    refreshing must last. A large tensor with no axis of `n_envs`, such as a motion clip, is taken to be constant.
    """
    originals: list[tuple[Any, dict[str, Any]]] = []
    copies: dict[int, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}

    def copied_tensor(x: torch.Tensor) -> torch.Tensor:
        if x.layout != torch.strided or (x.nbytes > _LARGE_BYTES and n_envs not in x.shape) or not x.numel():
            return x
        if (place := x.untyped_storage().data_ptr()) not in storages:  # Views of one buffer stay so.
            storages[place] = x.untyped_storage().clone()
        return x.new_empty(0).set_(storages[place], x.storage_offset(), x.shape, x.stride())

    def copied(x: Any) -> Any:
        if type(x) in (int, float, str, bool, type(None)):
            return x
        if id(x) not in copies:
            copies[id(x)] = x  # For whatever leads back to it.
            if type(x) is torch.Tensor:
                copies[id(x)] = copied_tensor(x)
            elif type(x) is dict:
                copies[id(x)] = {key: copied(part) for key, part in x.items()}
            elif type(x) in (list, tuple):
                copies[id(x)] = type(x)(map(copied, x) if len(x) <= _LONG else x)
            elif type(x) is deque:
                copies[id(x)] = deque(map(copied, x) if len(x) <= _LONG else x, x.maxlen)
            elif x is root or (is_stateful(x) and hasattr(x, "__dict__")):
                originals.append((x, own := dict(vars(x))))
                vars(x).update({name: copied(part) for name, part in own.items()})
        return copies[id(x)]

    try:
        copied(root)
        yield
    finally:
        for owner, own in originals:
            vars(owner).clear()
            vars(owner).update(own)
        # The two functions refer to each other, so the copies would wait on the GPU for Python's garbage collector.
        for held in (originals, copies, storages):
            held.clear()
