"""An exp and a reciprocal table as the Triton functions that the kernels call."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from pypace._inline.nodes import Node, argument, constant, fma
from pypace._inline.numbers import numbers_of
from pypace._inline.roles import exp_role, scaled_role
from pypace._inline.triton import jit, statements
from pypace._spec.definition import Definition

# Beyond these, a table's reads would cost more than the general path does.
_MOST_COEFFS = {"exp": 1 << 9, "reciprocal": 1 << 12}

_LN2 = math.log(2)
_ROUNDER = 1.5 * 2**23
_LEAST_EXPONENT = -160  # 2 to this power is 0 in float32
_SCORE_ROUNDING = 2.0**-19  # the spacing of float32 scores near 16
_SLOPE_ROUNDING = 2.0**-12  # gradients of scores are rounded to 16 bits


@functools.lru_cache(maxsize=64)
def exp_function(definition: Definition) -> Any:
    """`f(gap, factor)`: softmax's exp at `gap * factor`, and its slope. None if it is too large."""
    gap, factor = argument("gap", "float32"), argument("factor", "float32")
    if piece := _repeated_piece(definition):
        results = _from_repeated_piece(*piece, definition.description.pieces, gap, factor)
    elif definition.coeffs.size <= _MOST_COEFFS["exp"]:
        results = [exp_role(definition, gap * factor, order) for order in (0, 1)]
    else:
        return None
    return _function("gap, factor", results, definition)


@functools.lru_cache(maxsize=64)
def reciprocal_function(definition: Definition) -> Any:
    """`f(total)`: softmax's reciprocal, and its slope. None if the table is too large."""
    if definition.coeffs.size > _MOST_COEFFS["reciprocal"]:
        return None
    total = argument("total", "float32")
    results = [scaled_role(definition, "reciprocal", total, order) for order in (0, 1)]
    return _function("total", results, definition)


def _function(parameters: str, results: list[Node], definition: Definition) -> Any:
    lines, names = statements(results, numbers_of(definition, "float32"), quick=True)
    return jit(parameters, f"{lines}return {', '.join(names)}")


def _repeated_piece(definition: Definition) -> tuple[Polynomial, float] | None:
    """The piece at 0 and its centre, if all the table's pieces are copies of it.

    So it is with the best relative fit of a range-reduced exp. Its pieces are equally wide, and
    the one that lies s further on is exp(s) p(x - s). Finding it then takes no search and no read.
    A table counts as such if it differs by no more than rounding a score would make it.
    """
    pieces = definition.description.pieces
    if definition.modes.reduction != "exp" or pieces * -_LEAST_EXPONENT > 2**22:
        return None
    coeffs, points = definition.coeffs.astype(float), definition.points[1:-1].astype(float)
    origins = np.zeros(pieces) if definition.origins is None else definition.origins.astype(float)
    width, at_zero = _LN2 / pieces, int(np.searchsorted(points, 0, side="right"))
    centre = (at_zero - (pieces - 1) / 2) * width
    if abs(centre) > 0.75 * width:
        return None
    piece = Polynomial(coeffs[at_zero, ::-1])(Polynomial([-origins[at_zero], 1]))

    # Samples from end to end of the table's own pieces, and of the even ones.
    even = np.linspace(-_LN2 / 2, _LN2 / 2, pieces + 1)
    own = np.concatenate([even[:1], points.clip(even[0], even[-1]), even[-1:]])
    starts, ends = np.append(even[:-1], own[:-1]), np.append(even[1:], own[1:])
    x = np.linspace(starts + _SCORE_ROUNDING, ends - _SCORE_ROUNDING, 4 * coeffs.shape[1]).ravel()
    index, shift = np.searchsorted(points, x, side="right"), np.rint((x - centre) / width) * width
    for order, tolerance in enumerate((_SCORE_ROUNDING, _SLOPE_ROUNDING)):
        rows = np.polynomial.polynomial.polyder(coeffs[index, ::-1].T, order)
        actual = np.polynomial.polynomial.polyval(x - origins[index], rows, tensor=False)
        if not np.allclose(np.exp(shift) * piece.deriv(order)(x - shift), actual, tolerance, 0):
            return None
    return piece, centre


def _from_repeated_piece(
    piece: Polynomial, centre: float, pieces: int, gap: Node, factor: Node
) -> list[Node]:
    """The value and the slope. All is in units of ln 2, which the GPU's own exp2 takes."""
    x = fma(gap, factor * (1 / _LN2), -centre / _LN2)
    x = Node("maximum", "float32", (x, constant(_LEAST_EXPONENT, "float32")))
    if pieces.bit_count() == 1:
        shift = x + _ROUNDER / pieces - _ROUNDER / pieces
    else:  # a tie at 0 must stay one, however the reciprocal of `pieces` is rounded
        shift = (x * pieces + _ROUNDER - _ROUNDER) * (1 / pieces)
    t, results = x - shift, []
    for polynomial in (piece, piece.deriv()):
        first, *others = polynomial(Polynomial([centre, _LN2])).coef[::-1].tolist()
        y = constant(first, "float32")
        for coefficient in others:
            y = fma(y, t, coefficient)
        results.append(y * Node("exp2", "float32", (shift,)))
    return results
