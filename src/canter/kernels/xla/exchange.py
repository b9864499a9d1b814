"""Arrays, and a call to Python, between a running program and its host.

A program names its `Mailbox` by a ticket: three uint32, of which two are the address and the third is the latest
`answer`. Each handler takes the ticket first and gives it back first, which keeps the calls in order.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from canter.kernels.xla.ffi import Buffers, define_handler
from canter.kernels.xla.ir import BOOL, INT, POINTER, Function, Module, Value
from canter.kernels.xla.loading import register

_CALLBACK, _ANSWER, _INCOMING, _OUTGOING, _GET_MODES, _SET_MODES, _HOST_MODES = range(7)
_MODES_WORDS = 16  # More than any C library's fenv_t.
_PREFIX = "canter_exchange"
_Callback = ctypes.CFUNCTYPE(None)
_C = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


class Mailbox:
    """A program reads copies of `incoming`. `answer[0]` is 0 whenever it calls the host."""

    def __init__(self, incoming: Sequence[np.ndarray]) -> None:
        register(_PREFIX, ("receive", "send"), _define)
        self._words = np.zeros(_HOST_MODES + _MODES_WORDS, np.uint64)
        self._words[[_GET_MODES, _SET_MODES]] = [_address(_C.fegetenv), _address(_C.fesetenv)]
        self._host_modes = ctypes.c_void_p(self._words[_HOST_MODES:].ctypes.data)
        self._tables: dict[int, Any] = {}
        self.answer = self._words[_ANSWER:].data
        self.ticket = np.array([self._words.ctypes.data, 1], np.uint64).view(np.uint32)[:3]
        self._incoming = incoming
        self._point_to(_INCOMING, incoming)

    def receive(self, ticket: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """In a program."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (ticket, *self._incoming)]
        ticket, *arrays = jax.ffi.ffi_call(f"{_PREFIX}_receive", shapes)(ticket)
        return ticket, arrays

    def send(self, ticket: jax.Array, arrays: Sequence[jax.Array], outgoing: Sequence[np.ndarray]) -> jax.Array:
        """In a program: copy `arrays` to `outgoing`, and call the host. The ticket's last entry is its answer."""
        self._point_to(_OUTGOING, outgoing)
        assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in outgoing]
        return jax.ffi.ffi_call(f"{_PREFIX}_send", jax.ShapeDtypeStruct(ticket.shape, ticket.dtype))(ticket, *arrays)

    def run(self, callback: Callable[[], object], program: Callable[..., Any], *arguments: Any) -> Any:
        """`program` must return only at its end. `callback` cannot raise, and XLA may call it on any thread."""
        function = _Callback(callback)
        self._words[_CALLBACK] = _address(function)
        _C.fegetenv(self._host_modes)
        return program(*arguments)

    def _point_to(self, place: int, arrays: Sequence[np.ndarray]) -> None:
        assert all(x.flags.c_contiguous for x in arrays)
        table = np.array([(x.ctypes.data, x.nbytes) for x in arrays], np.uint64)
        self._tables[place], self._words[place] = (table, arrays), table.ctypes.data


def _address(function: Any) -> int:
    return ctypes.c_size_t.from_buffer(function).value


def _define(module: Module) -> None:
    define_handler(module, "receive", _receive)
    define_handler(module, "send", _send)


def _receive(code: Function, arguments: Buffers, results: Buffers) -> None:
    mailbox = arguments.at(0).data.load(POINTER)
    _copy_all(code, mailbox.word(_INCOMING).load(POINTER), results, is_incoming=True)
    _give_ticket(mailbox, results)


def _send(code: Function, arguments: Buffers, results: Buffers) -> None:
    mailbox = arguments.at(0).data.load(POINTER)
    _copy_all(code, mailbox.word(_OUTGOING).load(POINTER), arguments, is_incoming=False)
    mailbox.word(_ANSWER).store(code.constant(INT, 0))

    def call(place: int, *given: Value) -> None:
        code.emit("void", f"call void {mailbox.word(place).load(POINTER).name}({', '.join(map(str, given))})")

    # XLA has the CPU round tiny numbers to 0, which would change what an env computes.
    own_modes = code.emit(POINTER, f"alloca i64, i32 {_MODES_WORDS}, align 16")
    call(_GET_MODES, own_modes)
    call(_SET_MODES, mailbox.word(_HOST_MODES))
    call(_CALLBACK)
    call(_SET_MODES, own_modes)
    _give_ticket(mailbox, results)


def _copy_all(code: Function, table: Value, buffers: Buffers, is_incoming: bool) -> None:
    for index in code.range(1, buffers.length):
        host, size = table.word(index * 2 - 2).load(POINTER), table.word(index * 2 - 1).load(INT)
        ends = (buffers.at(index).data, host) if is_incoming else (host, buffers.at(index).data)
        code.intrinsic("void", "llvm.memcpy.p0.p0.i64", *ends, size, code.constant(BOOL, 0))


def _give_ticket(mailbox: Value, results: Buffers) -> None:
    ticket = results.at(0).data
    ticket.store(mailbox)
    ticket.word(1).store(mailbox.word(_ANSWER).load("i32"))
