"""XLA's foreign function interface, as `xla/ffi/api/c_api.h` lays it out in version 0.3. Places count 8-byte words."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from canter.kernels.xla.ir import INT, POINTER, Function, Module, Value, Variable

_MAJOR, _MINOR = 0, 3
_EXTENSION, _ARGUMENTS, _RESULTS = 1, 5, 10  # In a call frame.
_COUNT, _BUFFERS = 2, 4  # In its arguments or results.
_DATA, _RANK, _SHAPE = 3, 4, 5  # In a buffer.
_KIND, _METADATA, _VERSION = 1, 3, 3  # In an extension, and then in its metadata.
_ASKS_FOR_METADATA = 1


class Buffer(NamedTuple):
    address: Value

    @property
    def data(self) -> Value:
        return self.address.word(_DATA).load(POINTER)

    def size(self, axis: int) -> Value:
        """`axis` is negative, and counts from the last."""
        return self._size(self.address.word(_RANK).load(INT) + axis)

    def n_entries(self, without_last: int = 0) -> Value:
        """The product of its sizes."""
        rank = self.address.word(_RANK).load(INT)
        total = Variable(rank.like(1))
        for axis in rank.code.range(0, rank - without_last):
            total.value *= self._size(axis)
        return total.value

    def _size(self, axis: Value) -> Value:
        return self.address.word(_SHAPE).load(POINTER).word(axis).load(INT)


class Buffers(NamedTuple):
    """A call's arguments, or its results."""

    address: Value

    @property
    def length(self) -> Value:
        return self.address.word(_COUNT).load(INT)

    def at(self, index: Any) -> Buffer:
        return Buffer(self.address.word(_BUFFERS).load(POINTER).word(index).load(POINTER))


def data_address(buffers: int, index: int) -> int:
    """`Buffers(buffers).at(index).data`, read from Python during the call."""
    for place in (_BUFFERS, index, _DATA):
        buffers = ctypes.c_size_t.from_address(buffers + 8 * place).value
    return buffers


def define_handler(module: Module, name: str, body: Callable[[Function, Buffers, Buffers], None]) -> None:
    """A function that XLA can call. `body(code, arguments, results)` writes its work, which cannot fail."""

    def handler(code: Function, frame: Value) -> Value:
        no_error, extension = code.constant(POINTER, 0), frame.word(_EXTENSION).load(POINTER)
        with (
            code.when(extension.cast("ptrtoint", INT) > 0),
            code.when(extension.word(_KIND).load("i32").equals(_ASKS_FOR_METADATA)),
        ):
            version = extension.word(_METADATA).load(POINTER).word(_VERSION)
            version.store(code.integers([_MAJOR, _MINOR, 0]))  # The last is its traits.
            code.leave(no_error)
        body(code, Buffers(frame.word(_ARGUMENTS)), Buffers(frame.word(_RESULTS)))
        return no_error

    module.define(name, [POINTER], handler)
