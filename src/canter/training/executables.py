"""Compiled programs, shared among the runs that would each compile the same one.

On a CPU each program takes hundreds of memory mappings, and a process that runs out of those crashes.
"""

import contextlib
import gc
import hashlib
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from canter.training.jax_internals import arguments_of, holds_constants

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


@dataclass
class _Slot:
    compiled: Any = None


_slots: weakref.WeakValueDictionary[Any, _Slot] = weakref.WeakValueDictionary()


class Executable:
    """A lazily compiled program.

    `lower` gives the program. It is compiled when first needed, and again if it has been dropped to make room.
    """

    def __init__(self, lower: Callable[[], Any], device: Any) -> None:
        self._lower, self._device, self._slot = lower, device, _Slot()
        self.calls_python = False

    def get(self, lowered: Any = None) -> Any:
        if (compiled := self._slot.compiled) is None:
            lowered = lowered or self._lower()
            self.calls_python = calls_python(text := lowered.as_text())
            # The text has only the number of a callback, and only the shape of a constant that is held beside it.
            if not self.calls_python and not holds_constants(lowered):
                key = hashlib.sha256(text.encode()).digest(), arguments_of(lowered), lowered.out_tree, self._device
                self._slot = _slots.setdefault(key, _Slot())
            else:
                self._slot = _slots[object()] = _Slot()
            compiled = self._slot.compiled = self._slot.compiled or lowered.compile()
        return compiled


def calls_python(text: str) -> bool:
    """Whether a lowered program has a Python callback, which may raise."""
    return bool(re.search(r"custom_call @\w*callback", text))


def make_room() -> None:
    """Once half of the mappings that Linux allows are in use, drop every compiled program."""
    with contextlib.suppress(OSError):
        if 2 * _MAPPINGS.read_bytes().count(b"\n") > int(_MOST_MAPPINGS.read_text()):
            for slot in list(_slots.values()):
                slot.compiled = None
            jax.clear_caches()
            gc.collect()
