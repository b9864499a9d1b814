"""Values that are written as Python, such as `dict(net_arch=[64, 64], activation_fn=nn.ReLU)`. Nothing is run."""

import ast
import reprlib
from typing import Any

from canter.errors import InvalidHyperparameter

_LONGEST = 2_000


def read_literal(key: str, text: str) -> Any:
    """Numbers, text, lists, and dicts in either spelling. A name such as `nn.ReLU` stays that text."""
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST:,} characters")
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise InvalidHyperparameter(f"Cannot read {key}, {reprlib.repr(text)}: {error}.") from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, values):
            return _dict([(_value(key), _value(value)) for key, value in zip(keys, values, strict=True)])
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return _dict([(keyword.arg, _value(keyword.value)) for keyword in keywords])
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, name):
            return f"{_value(owner)}.{name}"
    found = reprlib.repr(ast.unparse(node)) if node else "**"
    raise ValueError(f"{found} would have to be run. Write its value out, with numbers, lists, names and dict(...)")


def _dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return built
