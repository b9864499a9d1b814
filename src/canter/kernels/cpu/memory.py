"""Raw memory operations for Numba kernels. Offsets count bytes, and nothing checks them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64
_BYTES = ir.IntType(8).as_pointer()


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _BYTES), [offset])


@intrinsic
def copy_bytes(typing: Any, target: Any, to: Any, source: Any, start: Any, size: Any) -> Any:
    """`memcpy`. A slice assignment would count references and test for overlap, which costs more than a short copy."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        destination = _address(context, builder, target, *arguments[:2])
        cgutils.raw_memcpy(builder, destination, _address(context, builder, source, *arguments[2:4]), arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start loading a cache line, so that the misses of several random reads overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
        read, keep_close, data = word(0), word(3), word(1)
        builder.call(function, [_address(context, builder, array, *arguments), read, keep_close, data])

    return types.void(array, types.intp), generate
