"""A table's evaluation as an expression. It gives the bits of libpace's `core/evaluate.h`."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from pypace._inline.nodes import (
    Node,
    clamp,
    constant,
    exponent_of,
    fma,
    fmod,
    halve,
    has_sign,
    power_of_two,
    read,
    round_to,
    select,
    significand_of,
)
from pypace._inline.numbers import FIRST, HIGHEST, LAST, LOWEST, working_dtype
from pypace._spec.definition import Definition
from pypace._spec.description import Description
from pypace._spec.fixed import Datapath
from pypace._spec.floats import FORMATS


class ExpConstants(NamedTuple):
    ln2: tuple[float, float, float]
    """Its parts. The first two are so short that their multiples are exact without an FMA."""
    least: float
    """Below it, exp rounds to 0."""
    greatest: float
    """Above it, exp rounds to infinity."""


def _exp_constants(text: str) -> ExpConstants:
    high, middle, low, least, greatest = map(float.fromhex, text.split())
    return ExpConstants((high, middle, low), least, greatest)


EXP_CONSTANTS = {
    "float32": _exp_constants("1.62e4p-1 3p-21 -1.05c610p-29 -1.9fe368p6 1.62e42ep6"),
    "float64": _exp_constants(
        "1.62e42feep-1 1a39efp-53 1.abc9e3b39803fp-56 -1.74910d52d3051p9 1.62e42fefa39efp9"
    ),
}


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Builds the expressions of one kind of table, which read the arrays of `numbers`."""

    description: Description
    has_origins: bool
    scans: bool = False
    """Whether to compare x with every point, for a target that is slow to read at an index."""

    @classmethod
    def of(cls, definition: Definition) -> Evaluator:
        return cls(definition.description, definition.origins is not None)

    @property
    def is_hardware(self) -> bool:
        return self.description.modes.arithmetic.is_hardware

    def evaluate(self, x: Node, x_dtype: str, order: int = 0) -> Node:
        """The table's derivative of this order, not yet rounded to x's dtype."""
        x = self.input(x, x_dtype)
        reduction = self.description.modes.reduction
        if reduction is None:
            y = self._bounded(x, order)
        else:
            y = self._exp(x, order) if reduction == "exp" else self._power(x, order)
            y = select(x.is_nan(), x, y)
            if self.is_hardware and order == 0:
                y = round_to(y, self.description.dtype)
        return y

    def input(self, x: Node, x_dtype: str) -> Node:
        """x in the working dtype. The hardware rounds it to its format."""
        if self.is_hardware and x_dtype != self.description.dtype:
            return round_to(x, self.description.dtype)
        return x.to(working_dtype(self.description, x_dtype))

    def polynomial(self, key: Node, order: int, may_be_infinite: bool = False) -> Node:
        """The derivative of this order of the piece that the key lies in."""
        degree, fixed = self.description.degree, self.description.modes.fixed
        if fixed:
            key = self.code(key, fixed)
        t, row = self.locate(key, order)
        terms = [term * math.perm(degree - k, order) for k, term in enumerate(row)]
        if fixed and not order:
            return _fixed_horner(fixed, terms, t)
        if len(terms) < 2:
            return select(t.is_nan(), t, terms[0] if terms else 0.0)
        y, is_infinite = terms[0], abs(t).equals(math.inf)
        for term in terms[1:]:
            step = self._step(y, t, term, order)
            # The limit at infinity, where a leading zero must not make NaN.
            y = select(y.equals(0) & is_infinite, term, step) if may_be_infinite else step
        return y

    def locate(self, key: Node, least_power: int = 0) -> tuple[Node, list[Node]]:
        """The key's offset from its piece's origin, and the coefficients, highest power first."""
        names = [f"c{power}" for power in range(self.description.degree, least_power - 1, -1)]
        row = self._row(key, names + ["origins"] * self.has_origins)
        return key - row.pop() if self.has_origins else key, row

    def code(self, x: Node, fixed: Datapath) -> Node:
        """x saturated at the outer points, and rounded to a fixed-point table's grid."""
        first, last = (read("limits", x.dtype, place) for place in (FIRST, LAST))
        return to_multiple(select(x < first, first, select(x > last, last, x)), fixed.x.place)

    def _row(self, key: Node, arrays: list[str]) -> list[Node]:
        """Each array's entry for the key's piece."""
        if not self.scans:
            found = self._bisect(key)
            return [read(array, key.dtype, 0, found) for array in arrays]
        row = [read(array, key.dtype) for array in arrays]
        for piece in range(1, self.description.pieces):
            passed = self._passes(key, read("thresholds", key.dtype, piece - 1))
            pairs = zip(arrays, row, strict=True)
            row = [select(passed, read(array, key.dtype, piece), held) for array, held in pairs]
        return row

    def _bisect(self, key: Node) -> Node | None:
        """The key's piece, or None if there is only one."""
        pieces = self.description.pieces
        if pieces == 1:
            return None

        def start_of(offset: int, piece: Node | None = None) -> Node:
            return read("thresholds", key.dtype, offset - 1, piece)

        # Either side of the first probe has at most a power of two of pieces.
        step = 1 << ((pieces - 1).bit_length() - 1)
        upper = pieces - step
        is_upper = self._passes(key, start_of(upper))
        piece: Node = select(is_upper, upper, constant(0, "int32"))
        second_step = step // 2
        while step := step // 2:
            threshold = start_of(step, piece)
            if step == second_step:  # Choosing between two thresholds is quicker than reading one.
                threshold = select(is_upper, start_of(upper + step), start_of(step))
            piece = select(self._passes(key, threshold), piece + step, piece)
        return piece

    def _passes(self, key: Node, threshold: Node) -> Node:
        if not self.description.modes.arithmetic.ties_go_left:
            return key >= threshold
        # The hardware puts +0 above -0.
        side, threshold_side = (
            select(has_sign(v), -1, constant(1, "int32")) for v in (key, threshold)
        )
        return (key > threshold) | key.equals(threshold) & (side > threshold_side)

    def _step(self, y: Node, t: Node, term: Node, order: int) -> Node:
        dtype = self.description.dtype
        if not self.is_hardware or order or dtype == "float32":
            return fma(y, t, term)
        product, addend = y.to("float64") * t.to("float64"), term.to("float64")
        total = product + addend
        # The product is exact. If it swallows the addend, that still has to break a tie.
        side = product * addend
        nudge = select(side > 0, 1 + 2**-30, select(side < 0, 1 - 2**-30, constant(1, "float64")))
        return round_to(select(total.equals(product), total * nudge, total), dtype)

    def _bounded(self, x: Node, order: int) -> Node:
        """A table without range reduction, under its outside mode."""
        outside = self.description.modes.outside
        lowest, highest, first, last = (
            read("limits", x.dtype, place) for place in (LOWEST, HIGHEST, FIRST, LAST)
        )
        is_outside, t = (x < lowest) | (x > highest), x
        if outside == "clamp":
            t = select(x < lowest, first, select(x > highest, last, x))
        elif outside == "periodic":
            start, period = read("period", "float64", 0), read("period", "float64", 1)
            rest = fmod(x.to("float64") - start, period)
            wrapped = (start + select(rest < 0, rest + period, rest)).to(x.dtype)
            t = select(is_outside, select(wrapped > last, last, wrapped), x)
        y = self.polynomial(t, order, may_be_infinite=outside != "periodic")
        if outside == "nan":
            return select(is_outside, math.nan, y)
        return (
            select(is_outside, 0, y) if outside == "zero" or (outside == "clamp" and order) else y
        )

    def _exp(self, x: Node, order: int) -> Node:
        _, least, greatest = EXP_CONSTANTS[x.dtype]
        t, exponent = reduce_exp(clamp(x, least - 8, greatest + 8))
        y = select(x < least, 0, scale(self.polynomial(t, order), exponent))
        if order:
            return y
        # The table's own error must not decide where exp overflows.
        largest = FORMATS[x.dtype].largest
        return select(x > greatest, math.inf, select(y > largest, largest, y))

    def _power(self, x: Node, order: int) -> Node:
        """A reciprocal, a square root or its reciprocal, which go as |x|^(halves / 2)."""
        modes = self.description.modes
        is_root = modes.reduction != "reciprocal"
        halves = {"sqrt": 1, "rsqrt": -1, "reciprocal": -2}[str(modes.reduction)] - 2 * order
        t, exponent = reduce_binades(abs(x), is_root)
        y = scale(self.polynomial(t, order), halve(exponent * halves))
        if order % 2 == 0:
            y = select(has_sign(x), -y, y)
        if not self.is_hardware:
            return select(x < 0, math.nan, y) if is_root else y
        near_zero = constant(0 if order else abs(modes.eps_const), x.dtype)
        return select(abs(x) < modes.eps, select(has_sign(x), -near_zero, near_zero), y)


def to_multiple(x: Node, place: float) -> Node:
    """The nearest multiple of a power of two, ties to even, where x is a small multiple."""
    rounder = math.ldexp(1.5 * place, FORMATS[x.dtype].bits - 1)
    return x + rounder - rounder


def _fixed_horner(path: Datapath, terms: list[Node], t: Node) -> Node:
    """The integer datapath, in float64, where its products are exact without an FMA."""
    wide = t.to("float64")
    total = constant(0, "float64")
    for power, term in zip(range(len(terms) - 1, -1, -1), terms, strict=True):
        place = path.sum_place(power)
        # Rounding after this offset truncates, as a product has at most 16 bits below the place.
        product = to_multiple(total * wide - place * (0.5 - 2**-18), place)
        total = product + to_multiple(term.to("float64"), place)
    y = to_multiple(total + path.sum_place(0) / 4, path.y.place).to(t.dtype)
    least, most = path.y_least * path.y.place, path.y_most * path.y.place
    return select(y < least, least, select(y > most, most, y))


def reduce_exp(x: Node) -> tuple[Node, Node]:
    """r and n such that x = r + n ln 2, for x within a few units of exp's finite range."""
    rounder = constant(1.5 * 2 ** (FORMATS[x.dtype].bits - 1), x.dtype)
    multiple = fma(x, math.log2(math.e), rounder) - rounder
    for part in EXP_CONSTANTS[x.dtype].ln2:
        x = fma(multiple, -part, x)
    return x, multiple.to("int32")


def reduce_binades(size: Node, is_root: bool) -> tuple[Node, Node]:
    """m and e such that size = m 2^e, with m in [1, 2), or for a root in [1, 4) with e even.

    Zero and infinity get m = 1, and an e so far out that scaling by half of it saturates.
    """
    form = FORMATS[size.dtype]
    is_subnormal, is_ordinary = size < form.least_normal, (size > 0) & (size < math.inf)
    normal = select(is_ordinary, select(is_subnormal, size * 2.0**form.bits, size), 1)
    significand, exponent = significand_of(normal), exponent_of(normal)
    far = constant(4 * form.max_exponent, "int32")
    exponent = select(is_subnormal, exponent - form.bits, exponent)
    exponent = select(is_ordinary, exponent, select(is_subnormal, -far, far))
    if not is_root:
        return significand, exponent
    even = halve(exponent) * 2
    return select(even < exponent, significand * 2, significand), even


def scale(x: Node, exponent: Node) -> Node:
    """x 2^exponent, rounded once if x is of ordinary size."""
    most = FORMATS[x.dtype].max_exponent
    normal = clamp(exponent, 1 - most, most)
    rest = clamp(exponent - normal, 1 - most, most)
    return x * power_of_two(rest, x.dtype) * power_of_two(normal, x.dtype)
