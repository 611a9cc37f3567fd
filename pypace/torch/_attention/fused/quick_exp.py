"""Rearrangements of common exp tables, which spare each score the search for its piece.

That search would take longer than both matrix products. A form gives the table's value and slope
at `gap * factor`, to within what rounding the score does to them. Each attempt gives None for a
table that is not of its kind.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.polynomial.polynomial import polyder, polyval

from pypace._inline.evaluation import Evaluator, to_multiple
from pypace._inline.nodes import Node, bits_of, constant, fma, read, select
from pypace._inline.numbers import Numbers, numbers_of
from pypace._inline.roles import exp_cutoff
from pypace._inline.triton import LANES, is_interpreting, operation, ptx
from pypace._spec.algebra import derivative
from pypace._spec.circuit import rounded_sum
from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.dtypes import SIZES, from_bits, round_to, to_bits

_LN2 = math.log(2)
_ROUNDER = 1.5 * 2**23  # Adding it rounds a float32 to an integer, which lands in the low bits.
_LEAST_EXPONENT = -160  # 2 to this power is 0 in float32.
_SCORE_ROUNDING = 2.0**-19  # The spacing of float32 scores near 16.
_SLOPE_ROUNDING = 2.0**-12  # The gradients of scores are rounded to 16 bits.


class Form(NamedTuple):
    """The expressions of a value and its slope, and the arrays that they read."""

    results: list[Node]
    numbers: Numbers


def _in_octaves(gap: Node, factor: Node, origin: float = 0.0) -> Node:
    """The argument in units of ln 2, which the GPU's own exp2 takes. -inf becomes finite."""
    return _bounded("maximum", fma(gap, factor * (1 / _LN2), -origin / _LN2), _LEAST_EXPONENT)


def _bounded(function: str, x: Node, bound: float) -> Node:
    """The "minimum" or "maximum" of x and a bound. NaN stays."""
    template = f"tl.{function}({{}}, {{}}, propagate_nan=tl.PropagateNan.ALL)"
    return operation(template, "float32", x, constant(bound, "float32"))


def _exp2(x: Node) -> Node:
    return operation("tl.exp2({})", "float32", x)


def _piece(definition: Definition, index: int) -> Polynomial:
    """A piece in powers of the reduced argument itself."""
    origin = 0.0 if definition.origins is None else float(definition.origins[index])
    return Polynomial(definition.coeffs[index, ::-1].astype(float))(Polynomial([-origin, 1]))


def repeated_piece(definition: Definition, gap: Node, factor: Node) -> Form | None:
    """For a range-reduced table whose pieces are all copies of one, as the best fit's are.

    They are equally wide, and the one that lies s further on than p is exp(s) p(x - s).
    """
    pieces = definition.description.pieces
    if definition.modes.reduction != "exp" or pieces * -_LEAST_EXPONENT > 2**22:
        return None
    at_zero = int(np.searchsorted(definition.points[1:-1], 0, side="right"))
    piece, offset = _piece(definition, at_zero), at_zero - (pieces - 1) / 2
    centre = offset * _LN2 / pieces
    if abs(offset) > 0.5 or not _is_repeated(definition, piece, centre):
        return None

    # Where 0 is the end of its piece, it is a tie below, which rounds to the even 0.
    x = _in_octaves(gap, factor, centre)
    if pieces.bit_count() == 1:
        shift = x + _ROUNDER / pieces - _ROUNDER / pieces
    else:
        shift = (x * pieces + _ROUNDER - _ROUNDER) * (1 / pieces)
    results = []
    for polynomial in (piece, piece.deriv()):
        first, *others = polynomial(Polynomial([centre, _LN2])).coef[::-1].tolist()
        y = constant(first, "float32")
        for coefficient in others:
            y = fma(y, x - shift, coefficient)
        results.append(y * _exp2(shift))
    return Form(results, {})


def _is_repeated(definition: Definition, piece: Polynomial, centre: float) -> bool:
    """Compares from end to end of the table's own pieces, and of the even ones."""
    coeffs, points = definition.coeffs.astype(float), definition.points[1:-1].astype(float)
    width, even = _LN2 / len(coeffs), np.linspace(-_LN2 / 2, _LN2 / 2, len(coeffs) + 1)
    own = np.concatenate([even[:1], points.clip(even[0], even[-1]), even[-1:]])
    starts, ends = np.append(even[:-1], own[:-1]), np.append(even[1:], own[1:])
    x = np.linspace(starts + _SCORE_ROUNDING, ends - _SCORE_ROUNDING, 4 * coeffs.shape[1]).ravel()
    index, shift = np.searchsorted(points, x, side="right"), np.rint((x - centre) / width) * width
    t = x if definition.origins is None else x - definition.origins[index]
    return all(
        np.allclose(
            np.exp(shift) * piece.deriv(order)(x - shift),
            polyval(t, polyder(coeffs[index, ::-1].T, order), tensor=False),
            rtol=tolerance,
            atol=0,
        )
        for order, tolerance in enumerate((_SCORE_ROUNDING, _SLOPE_ROUNDING))
    )


def even_cells(definition: Definition, gap: Node, factor: Node) -> Form | None:
    """For a range-reduced table that has at most one point in each of 31 even cells.

    A cell's word is that point, with the number of the cell's first piece in its lowest bits.
    """
    pieces, terms = definition.coeffs.shape
    if definition.modes.reduction != "exp" or pieces > LANES or terms > 6:
        return None
    points = (definition.points[1:-1].astype(float) / _LN2).clip(-0.51, 0.51)
    middle = LANES // 2 - 1
    cells = np.rint(points * 2 * middle).astype(int) + middle
    if len(set(cells)) < len(cells):
        return None
    words = np.ones(LANES, np.float32)
    # Those bits must not move a point across 0, which is every row's greatest argument.
    words[cells] = np.where(points > 0, points + 2**-60, points - 2**-60)
    firsts = np.searchsorted(cells, np.arange(LANES))
    numbers = {"words": (words.view(np.int32) & -LANES | firsts).astype(np.int32).view(np.float32)}
    rows = [_piece(definition, index)(Polynomial([0, _LN2])).coef for index in range(pieces)]
    for power in range(terms):  # NumPy drops leading zeros.
        numbers[f"c{power}"] = np.array([row[power:][:1].sum() for row in rows], np.float32)

    x = _in_octaves(gap, factor)
    octave = x + _ROUNDER - _ROUNDER
    t = x - octave
    word = read("words", "float32", 0, bits_of(fma(t, 2 * middle, _ROUNDER + middle)))
    index = select(t >= word, bits_of(word) + 1, bits_of(word))
    y, *others = (read(f"c{power}", "float32", 0, index) for power in reversed(range(terms)))
    slope = constant(0, "float32")
    for step, coefficient in enumerate(others):
        slope, y = fma(slope, t, y) if step else y, fma(y, t, coefficient)
    return Form([y * _exp2(octave), slope * (1 / _LN2) * _exp2(octave)], numbers)


def all_answers(definition: Definition, gap: Node, factor: Node) -> Form | None:
    """For a 16-bit hardware table, which has only 32,768 inputs that are not positive."""
    dtype = definition.dtype
    if not definition.modes.arithmetic.is_hardware or SIZES[dtype] != 2:
        return None
    inputs = -from_bits(np.arange(2**15, dtype=np.uint16), dtype)
    inputs[0] = 0
    values = evaluate_in_dtype(definition, inputs).astype(np.float32)
    slopes = evaluate_in_dtype(derivative(definition, 1), inputs.astype(np.float32))
    cutoff = exp_cutoff(definition, "float32")
    is_zero_there = not any(array[inputs < cutoff * 0.99].any() for array in (values, slopes))

    # Entries of 16 bits make for fewer cache lines, and those are what limits the speed.
    numbers = {"values": values, "slopes": slopes}
    numbers = {name: to_bits(round_to(a, dtype), dtype).view("u2") for name, a in numbers.items()}
    x, decode = gap * factor, f"{{}}.to(tl.uint16).to(tl.{dtype}, bitcast=True).to(tl.float32)"
    index = _nearest_bits(abs(x), dtype)
    results = [operation(decode, "float32", read(name, "int32", 0, index)) for name in numbers]
    return Form([y if is_zero_there else select(x < cutoff, 0, y) for y in results], numbers)


def _nearest_bits(x: Node, dtype: str) -> Node:
    """The bits of x rounded to a 16-bit dtype."""
    if is_interpreting():
        return operation(
            f"{{}}.to(tl.{dtype}).to(tl.uint16, bitcast=True).to(tl.int32)", "int32", x
        )
    # Converting a pair is several times as quick as Triton's conversion of one number.
    pair = "f16x2" if dtype == "float16" else "bf16x2"
    return ptx(f"cvt.rn.{pair}.f32 $0, 0f00000000, $1;", "int32", x)


def fixed_in_float32(definition: Definition, gap: Node, factor: Node) -> Form | None:
    """For a fixed-point table that reaches 0, with the steps of libpace's `core/fixed_point.h`.

    Looking its codes up would be slower, as they overflow what attention leaves of the L1 cache.
    """
    circuit, degree = definition.circuit(), definition.description.degree
    if circuit is None or definition.dtype != "float32" or circuit.last < 0 or not degree:
        return None
    path, numbers, x = circuit.path, numbers_of(definition, "float32"), gap * factor
    # Beside its rounder, a sum's last place is that of a float32.
    rounders = [_ROUNDER * path.sum_place(power) for power in range(degree)]
    for power, rounder in enumerate(rounders):
        numbers[f"c{power}"] = numbers[f"c{power}"] + np.float32(rounder)
    t, terms = Evaluator.of(definition).locate(to_multiple(x, path.x.place))
    y, slope = terms[0], terms[0] * degree
    for power, term in zip(reversed(range(degree)), terms[1:], strict=True):
        y = _fma_downward(y, t, term, path.sum_place(power)) - rounders[power]
        slope = fma(slope, t, (term - rounders[power]) * power) if power else slope
    y = to_multiple(y + path.sum_place(0) / 4, path.y.place)
    codes = rounded_sum(circuit.sums[-1], path.guard_bits)
    if codes.min() < path.y_least:
        y = _bounded("maximum", y, path.y_least * path.y.place)
    if codes.max() > path.y_most:
        y = _bounded("minimum", y, path.y_most * path.y.place)
    cutoff = exp_cutoff(definition, "float32")
    return Form([select(x < cutoff, 0, result) for result in (y, slope)], numbers)


def _fma_downward(a: Node, b: Node, c: Node, place: float) -> Node:
    """a * b + c rounded down, where float32 numbers are `place` apart."""
    if not is_interpreting():
        return ptx("fma.rm.f32 $0, $1, $2, $3;", "float32", a, b, c)
    exact = a.to("float64") * b.to("float64") + c.to("float64")
    return (operation("tl.floor({})", "float64", exact * (1 / place)) * place).to("float32")


QUICK_FORMS = repeated_piece, even_cells, all_answers, fixed_in_float32
