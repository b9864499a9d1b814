"""Arrays, and a call to Python, between a running program and its host.

A program names its `Mailbox` by a ticket: three uint32, of which two are the address and the third is the host's latest
answer. Each handler takes the ticket first and gives it back first, which keeps the calls in order.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from canter.kernels.xla.ffi import Buffers, data_address, define_handler
from canter.kernels.xla.ir import BOOL, INT, POINTER, Function, Module, Value
from canter.kernels.xla.loading import register

LEAVE = 0
"""The answer on which a program must return."""

_CALLBACK, _ANSWER, _INCOMING, _OUTGOING, _SENT, _GET_MODES, _SET_MODES, _HOST_MODES = range(8)
_MODES_WORDS = 16  # More than any C library's fenv_t.
_PREFIX = "canter_exchange"
_Callback = ctypes.CFUNCTYPE(None)
_C = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


class Mailbox:
    """A program reads copies of `incoming`."""

    def __init__(self, incoming: Sequence[np.ndarray]) -> None:
        register(_PREFIX, ("receive", "send"), _define)
        self._words = np.zeros(_HOST_MODES + _MODES_WORDS, np.uint64)
        self._words[[_GET_MODES, _SET_MODES]] = [_address(_C.fegetenv), _address(_C.fesetenv)]
        self._host_modes = ctypes.c_void_p(self._words[_HOST_MODES:].ctypes.data)
        self._tables: dict[int, Any] = {}
        self._point_to(_INCOMING, incoming)
        self._error: BaseException | None = None
        self.is_unanswered = False

    def ticket(self, answer: int) -> np.ndarray:
        return np.array([self._words.ctypes.data, answer], np.uint64).view(np.uint32)[:3]

    def receive(self, ticket: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """In a program."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (ticket, *self._tables[_INCOMING][1])]
        ticket, *arrays = jax.ffi.ffi_call(f"{_PREFIX}_receive", shapes)(ticket)
        return ticket, arrays

    def send(
        self, ticket: jax.Array, arrays: Sequence[jax.Array], outgoing: Sequence[np.ndarray], lent: Sequence[Any] = ()
    ) -> jax.Array:
        """In a program, in one place: copy `arrays` to `outgoing`, and call the host, which may `borrow`."""
        assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in outgoing]
        self._point_to(_OUTGOING, outgoing)
        self._lent = [(1 + len(arrays) + place, x.shape, x.dtype) for place, x in enumerate(lent)]
        call = jax.ffi.ffi_call(f"{_PREFIX}_send", jax.ShapeDtypeStruct(ticket.shape, ticket.dtype))
        return call(ticket, *arrays, *lent)

    def borrow(self, place: int) -> np.ndarray:
        """A copy of one of `lent`. It is valid only while the program waits for `respond`."""
        index, shape, dtype = self._lent[place]
        array = np.empty(shape, dtype)
        ctypes.memmove(array.ctypes.data, data_address(int(self._words[_SENT]), index), array.nbytes)
        return array

    def run(self, respond: Callable[[], int] | None, program: Callable[..., Any], *arguments: Any) -> Any:
        """`respond` answers each `send`, on this thread. What it raises is raised here, once the program has left.

        XLA may move a program to a thread of its own. It is then told to leave, and its last `send` `is_unanswered`.
        """
        self.is_unanswered = False
        next(responding := self._responding(respond, threading.get_ident()))
        self._callback = _Callback(responding.__next__)
        self._words[_CALLBACK] = _address(self._callback)
        _C.fegetenv(self._host_modes)
        # A call whose arguments are not ready is left to another thread, and returns at once.
        result = jax.block_until_ready(program(*jax.block_until_ready(arguments)))
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return result

    def _responding(self, respond: Callable[[], int] | None, thread: int) -> Iterator[None]:
        """The program resumes this. A function could meet a signal's exception before its `try`, and lose it."""
        words = self._words.data
        try:
            yield
            while respond and threading.get_ident() == thread:
                words[_ANSWER] = respond()
                yield
            self.is_unanswered = True
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error, words[_ANSWER] = error, LEAVE
        yield

    def _point_to(self, place: int, arrays: Sequence[np.ndarray]) -> None:
        """The table has their count, then the address and the size of each."""
        assert all(x.flags.c_contiguous for x in arrays)
        table = np.array([len(arrays), *(word for x in arrays for word in (x.ctypes.data, x.nbytes))], np.uint64)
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
    mailbox.word(_ANSWER).store(code.constant(INT, LEAVE))
    mailbox.word(_SENT).store(arguments.address)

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
    for index in code.range(1, table.load(INT) + 1):
        host, size = table.word(index * 2 - 1).load(POINTER), table.word(index * 2).load(INT)
        ends = (buffers.at(index).data, host) if is_incoming else (host, buffers.at(index).data)
        code.intrinsic("void", "llvm.memcpy.p0.p0.i64", *ends, size, code.constant(BOOL, 0))


def _give_ticket(mailbox: Value, results: Buffers) -> None:
    ticket = results.at(0).data
    ticket.store(mailbox)
    ticket.word(1).store(mailbox.word(_ANSWER).load("i32"))
