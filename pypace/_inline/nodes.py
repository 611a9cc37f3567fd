"""Expressions over scalars, and the walk by which a printer visits one.

A printer has to know these operations:

    input, constant, read, convert, select, fma, fmod, abs,
    add, sub, mul, lt, le, eq, ne, and, or, bitcast, shift_left, shift_right

The last three occur only inside composites. A printer that lacks them prints those its own way.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias, TypeVar

from pypace._spec.dtypes import round_to as round_values
from pypace._spec.floats import FORMATS

Operand: TypeAlias = "Node | float"
_Value = TypeVar("_Value")

INTEGERS = {"float32": "int32", "float64": "int64"}
INFIX = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
}
"""The operations that C and Python spell alike."""

_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Its dtype is bool, int32, int64, float32 or float64."""

    operation: str
    dtype: str
    operands: tuple[Node, ...] = ()
    detail: Any = None
    """An input's name, a constant's value, a read's array and offset, or a rounding's dtype."""
    expansion: Node | None = None
    """A composite's value in simpler operations."""
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))

    def __add__(self, other: Operand) -> Node:
        return _apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return _apply("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return self if other == 1 else _apply("mul", self, other)

    def __neg__(self) -> Node:
        return self * -1  # Unlike 0 - x, this flips the sign of a zero too.

    def __abs__(self) -> Node:
        return _apply("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return _apply("lt", self, other, dtype="bool")

    def __le__(self, other: Operand) -> Node:
        return _apply("le", self, other, dtype="bool")

    def __gt__(self, other: Operand) -> Node:
        return _apply("lt", other, self, dtype="bool")

    def __ge__(self, other: Operand) -> Node:
        return _apply("le", other, self, dtype="bool")

    def __and__(self, other: Operand) -> Node:
        return _apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return _apply("or", self, other)

    def equals(self, other: Operand) -> Node:
        return _apply("eq", self, other, dtype="bool")

    def is_nan(self) -> Node:
        return _apply("ne", self, self, dtype="bool")

    def to(self, dtype: str) -> Node:
        """The nearest value of another dtype. A float must be whole to become an integer."""
        return self if dtype == self.dtype else Node("convert", dtype, (self,))


def argument(name: str, dtype: str) -> Node:
    return Node("input", dtype, detail=name)


def constant(value: float, dtype: str) -> Node:
    exact = float(round_values(value, dtype)) if dtype in INTEGERS else int(value)
    return Node("constant", dtype, detail=exact)


def read(array: str, dtype: str, offset: int = 0, index: Node | None = None) -> Node:
    """`array[offset + index]`. The printer is given the arrays by name."""
    return Node("read", dtype, () if index is None else (index,), (array, offset))


def _alike(*operands: Operand) -> tuple[Node, ...]:
    """Plain numbers take the dtype of the nodes beside them."""
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Node)}
    return tuple(o if isinstance(o, Node) else constant(o, dtype) for o in operands)


def _apply(operation: str, *operands: Operand, dtype: str | None = None) -> Node:
    nodes = _alike(*operands)
    return Node(operation, dtype or nodes[0].dtype, nodes)


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    return _apply("fma", a, b, c)


def fmod(a: Node, b: Node) -> Node:
    return _apply("fmod", a, b)


def select(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    choices = _alike(if_true, if_false)
    return Node("select", choices[0].dtype, (condition, *choices))


def clamp(x: Node, low: float, high: float) -> Node:
    """NaN gives `low`."""
    return select(x > low, select(x < high, x, high), low)


def _composite(expand: Callable[..., Node]) -> Callable[..., Node]:
    """Makes a function of a node, and perhaps a detail, an operation that a printer may know."""

    @functools.wraps(expand)
    def build(x: Node, *detail: Any) -> Node:
        expansion = expand(x, *detail)
        return Node(expand.__name__, expansion.dtype, (x,), next(iter(detail), None), expansion)

    return build


def bits_of(x: Node) -> Node:
    return _apply("bitcast", x, dtype=INTEGERS[x.dtype])


@_composite
def has_sign(x: Node) -> Node:
    """Whether x is negative or -0."""
    return bits_of(x) < 0


@_composite
def halve(n: Node) -> Node:
    """Half of an integer, rounded down."""
    return _apply("shift_right", n, 1)


@_composite
def exponent_of(x: Node) -> Node:
    """The floor of log2(x), for a positive normal number."""
    form = FORMATS[x.dtype]
    return _apply("shift_right", bits_of(x), form.bits - 1).to("int32") - form.max_exponent


@_composite
def significand_of(x: Node) -> Node:
    """x / 2^exponent_of(x), which is in [1, 2)."""
    form = FORMATS[x.dtype]
    unit = 1 << (form.bits - 1)
    return _apply("bitcast", bits_of(x) & (unit - 1) | form.max_exponent * unit, dtype=x.dtype)


@_composite
def power_of_two(exponent: Node, dtype: str) -> Node:
    """2^exponent, which must be a normal number."""
    form = FORMATS[dtype]
    biased = (exponent + form.max_exponent).to(INTEGERS[dtype])
    return _apply("bitcast", _apply("shift_left", biased, form.bits - 1), dtype=dtype)


@_composite
def round_to_16_bits(x: Node, dtype: str) -> Node:
    """x rounded once to float16 or bfloat16, as a float32."""
    form, size = FORMATS[dtype], abs(x.to("float64"))
    # Beside this power of two, doubles are as far apart as the format's numbers are near x.
    exponent = exponent_of(clamp(size, form.least_normal, form.largest))
    rounder = power_of_two(exponent + (53 - form.bits), "float64")
    rounded = size + rounder - rounder
    rounded = select(rounded > form.largest, math.inf, rounded).to("float32")
    return select(has_sign(x), -rounded, rounded)


def round_to(x: Node, dtype: str) -> Node:
    """x rounded once to a float dtype. A 16-bit value is held as a float32."""
    return x.to(dtype) if dtype in INTEGERS else round_to_16_bits(x, dtype)


def walk(
    results: Sequence[Node],
    emit: Callable[..., _Value],
    knows: Container[str] = (),
) -> list[_Value]:
    """What a printer makes of the results, by `emit(node, *what it made of the operands)`.

    Equal nodes are emitted once. A composite is expanded unless the printer `knows` it.
    """

    def inputs_of(node: Node) -> tuple[Node, ...]:
        return (
            (node.expansion,) if node.expansion and node.operation not in knows else node.operands
        )

    needed, pending = set(), list(results)
    while pending:  # An expression can be too deep for recursion.
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += inputs_of(node)

    values: list[_Value] = []
    place_of: dict[Node, int] = {}
    place_of_key: dict[Any, int] = {}
    for node in sorted(needed, key=lambda node: node.serial):
        places = tuple(place_of[operand] for operand in inputs_of(node))
        if inputs_of(node) is not node.operands:
            (place_of[node],) = places
            continue
        key = node.operation, node.dtype, repr(node.detail), places
        if key not in place_of_key:
            place_of_key[key] = len(values)
            values.append(emit(node, *[values[place] for place in places]))
        place_of[node] = place_of_key[key]
    return [values[place_of[result]] for result in results]
