"""Writing LLVM IR with Python's operators, `for` and `with`.

The Python runs once, and only records instructions: the body of a `for` over `Function.range` is a loop's body.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

INT, POINTER, FLOAT, BOOL = "i64", "ptr", "float", "i1"


@dataclass(frozen=True, eq=False)
class Value:
    """A number, a vector or a pointer. Adding to a pointer counts floats."""

    code: "Function"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: Any) -> "Value":
        if self.type == POINTER:
            return self.code.emit(POINTER, f"getelementptr float, {self}, {self.code.constant(INT, other)}")
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: Any) -> "Value":
        return self._arithmetic("sub", "fsub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._arithmetic("mul", "fmul", other)

    def __truediv__(self, other: Any) -> "Value":
        """Integers are rounded toward 0."""
        return self._arithmetic("sdiv", "fdiv", other)

    def __lt__(self, other: Any) -> "Value":
        return self._compare("icmp slt", "fcmp olt", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compare("icmp sgt", "fcmp ogt", other)

    def equals(self, other: Any) -> "Value":
        return self._compare("icmp eq", "fcmp oeq", other)

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {if_true.like(if_false)}")

    def at_most(self, limit: Any) -> "Value":
        """NaN stays NaN."""
        return (self > limit).choose(self.like(limit), self)

    def at_least(self, limit: Any) -> "Value":
        return (self < limit).choose(self.like(limit), self)

    def times_plus(self, factor: Any, term: Any) -> "Value":
        """For vectors of floats, with one rounding."""
        name = f"llvm.fma.v{self.lanes}f32"
        return self.code.intrinsic(self.type, name, self, self.like(factor), self.like(term))

    def sqrt(self) -> "Value":
        return self.code.intrinsic(self.type, f"llvm.sqrt.{f'v{self.lanes}' if self.lanes else ''}f32", self)

    def sum(self) -> "Value":
        """Of a vector's lanes, by halves."""
        if self.lanes == 1:
            return self.code.emit(FLOAT, f"extractelement {self}, i32 0")
        low, high = (self.shuffle(self, range(start, start + self.lanes // 2)) for start in (0, self.lanes // 2))
        return (low + high).sum()

    def like(self, other: Any) -> "Value":
        return self.code.constant(self.type, other)

    def cast(self, how: str, to: str) -> "Value":
        return self.code.emit(to, f"{how} {self} to {to}")

    def repeated(self, lanes: int) -> "Value":
        first = self.code.emit(kind := vector(lanes, self.type), f"insertelement {kind} poison, {self}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: "Value", places: Sequence[int]) -> "Value":
        """`places` count through this vector and then `other`."""
        kind = self.type.replace(str(self.lanes), str(len(places)), 1)
        return self.code.emit(kind, f"shufflevector {self}, {other}, {self.code.integers(places)}")

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0]) if self.type.startswith("<") else 0

    def word(self, index: Any) -> "Value":
        """The address of an 8-byte field."""
        return self.code.emit(POINTER, f"getelementptr i64, {self}, {self.code.constant(INT, index)}")

    def load(self, kind: str, mask: "Value | None" = None) -> "Value":
        """Lanes outside `mask` are 0, and their memory is not touched."""
        if mask is None:
            return self.code.emit(kind, f"load {kind}, {self}, align 4")
        given = self, self.code.constant("i32", 4), mask, self.code.constant(kind, 0)
        return self.code.intrinsic(kind, f"llvm.masked.load.v{mask.lanes}f32.p0", *given)

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        if mask is None:
            self.code.lines.append(f"store {value}, {self}, align 4")
        else:
            given = value, self, self.code.constant("i32", 4), mask
            self.code.intrinsic("void", f"llvm.masked.store.v{mask.lanes}f32.p0", *given)

    def _arithmetic(self, for_integers: str, for_floats: str, other: Any) -> "Value":
        operation = for_floats if FLOAT in self.type else for_integers
        return self.code.emit(self.type, f"{operation} {self}, {self.like(other).name}")

    def _compare(self, for_integers: str, for_floats: str, other: Any) -> "Value":
        operation, kind = for_floats if FLOAT in self.type else for_integers, vector(self.lanes, BOOL)
        return self.code.emit(kind if self.lanes else BOOL, f"{operation} {self}, {self.like(other).name}")


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._type, self._place = first.type, Value(first.code, POINTER, f"%{first.code.fresh()}")
        first.code.lines.insert(0, f"{self._place.name} = alloca {first.type}")
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value)


class Function:
    """The body of one function."""

    def __init__(self, module: "Module") -> None:
        self._module, self._numbers = module, itertools.count()
        self.lines: list[str] = []

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, kind: str, instruction: str) -> Value:
        name = f"%{self.fresh()}"
        self.lines.append(instruction if kind == "void" else f"{name} = {instruction}")
        return Value(self, kind, name)

    def constant(self, kind: str, number: Any) -> Value:
        """A `Value` passes through."""
        if isinstance(number, Value):
            assert number.type == kind, (number.type, kind)
            return number
        if number == 0 or FLOAT not in kind:
            return Value(self, kind, str(number or "zeroinitializer"))
        # A float is written as the bits of the double that equals it.
        bits = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
        lanes = Value(self, kind, "").lanes
        return Value(self, kind, f"<{', '.join([f'float {bits}'] * lanes)}>" if lanes else bits)

    def integers(self, numbers: Sequence[int]) -> Value:
        return Value(self, vector(len(numbers), "i32"), f"<{', '.join(f'i32 {number}' for number in numbers)}>")

    def call(self, name: str, *arguments: Any) -> None:
        """A function that the module already has."""
        given = map(self.constant, self._module.signatures[name], arguments)
        self.emit("void", f"call void @{name}({', '.join(map(str, given))})")

    def intrinsic(self, kind: str, name: str, *arguments: Value) -> Value:
        self._module.declarations[name] = f"declare {kind} @{name}({', '.join(x.type for x in arguments)})"
        return self.emit(kind, f"call {kind} @{name}({', '.join(map(str, arguments))})")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.fresh(), self.fresh()
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def range(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        yield from self.advance(Variable(self.constant(INT, start)), stop, step)

    def advance(self, position: Variable, stop: Any, step: int) -> Iterator[Value]:
        """As `range`, for a later loop to go on from."""
        top = self.fresh()
        self.lines += [f"br label %{top}", f"{top}:"]
        with self.when((current := position.value) < stop):
            yield current
            position.value = current + step
            self.lines += [f"br label %{top}", f"{self.fresh()}:"]

    def leave(self, result: Value) -> None:
        self.lines += [f"ret {result}", f"{self.fresh()}:"]


class Module:
    def __init__(self) -> None:
        self.signatures: dict[str, Sequence[str]] = {}
        self.declarations: dict[str, str] = {}
        self._definitions: list[str] = []

    def define(self, name: str, kinds: Sequence[str], body: Callable[..., Value | None]) -> None:
        """`body(code, *arguments)` writes the function, and returns its result, if any."""
        code = Function(self)
        arguments = [Value(code, kind, f"%{code.fresh()}") for kind in kinds]
        result = body(code, *arguments)
        head = f"define {result.type if result else 'void'} @{name}({', '.join(map(str, arguments))}) noinline nounwind"
        self._definitions.append("\n".join([head + " {", *code.lines, f"ret {result or 'void'}", "}"]))
        self.signatures[name] = kinds

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *self._definitions])


def vector(lanes: int, kind: str = FLOAT) -> str:
    return f"<{lanes} x {kind}>"
