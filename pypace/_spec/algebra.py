"""A table's derivatives and its antiderivative."""

from __future__ import annotations

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.dtypes import arithmetic_dtype, round_to
from pypace._spec.floats import FORMATS
from pypace._spec.modes import Modes
from pypace._spec.polynomials import Polynomials, horner, in_float64, magnitude
from pypace._spec.subnormals import keeping_subnormals

_MAX_ROUNDINGS = 16  # of the largest value, that storing a derivative in float32 may cost


@keeping_subnormals()
@np.errstate(all="ignore")
def derivative(definition: Definition, order: int) -> Definition:
    """The derivative's table: in float32 if that holds it to rounding, else in float64."""
    pieces = Polynomials.of(definition, "derivative table")
    exact = pieces.coeffs.astype(np.longdouble)
    for _ in range(min(order, exact.shape[1])):
        exact = exact[:, :-1] * np.arange(exact.shape[1] - 1, 0, -1)
    if not exact.size:
        exact = np.zeros((len(exact), 1), np.longdouble)

    points = pieces.finite_points()
    offsets = np.linspace(points[:-1], points[1:], 4) - pieces.origins
    reach = np.abs(offsets).max(axis=0)
    coeffs, dtype = in_float64(exact, reach, points), arithmetic_dtype(definition.dtype)
    if dtype != "float64":
        narrow = round_to(coeffs, dtype)
        allowed = _MAX_ROUNDINGS * FORMATS[dtype].roundoff * np.abs(horner(coeffs, offsets)).max()
        if (magnitude(narrow - coeffs, reach) <= allowed).all():
            coeffs = narrow
        else:
            dtype = "float64"
    modes = definition.modes
    stored_points = pieces.points if modes.arithmetic.ties_go_left else definition.points
    outside = "zero" if modes.outside == "clamp" else modes.outside
    return Definition(coeffs, stored_points, definition.origins, dtype, Modes(outside))
