"""A table's derivatives and its antiderivative."""

from __future__ import annotations

from typing import Any

import numpy as np

from pypace._spec.accuracy import Accuracy
from pypace._spec.definition import Definition
from pypace._spec.dtypes import arithmetic_dtype, round_to
from pypace._spec.floats import FORMATS
from pypace._spec.modes import Modes
from pypace._spec.polynomials import Polynomials, horner, in_float64, magnitude, value_axes_last
from pypace._spec.subnormals import keeping_subnormals

_MAX_ROUNDINGS = 16
"""What storing a derivative in float32 may cost, in roundings of its largest value."""
_MAX_MEAN = 1e-3
"""The largest mean that counts as a periodic table's error, as a share of its largest value."""


@keeping_subnormals()
@np.errstate(all="ignore")
def derivative(definition: Definition, order: int) -> Definition:
    """The derivative's table: in float32 if that holds it to rounding, else in float64."""
    pieces = Polynomials.of(definition, "derivative table")
    exact = pieces.coeffs.astype(np.longdouble)
    for _ in range(min(order, exact.shape[-1] - 1)):
        exact = exact[..., :-1] * np.arange(exact.shape[-1] - 1, 0, -1)
    if order > definition.description.degree:
        exact = np.zeros_like(exact)

    points = pieces.finite_points()
    offsets = np.linspace(points[:-1], points[1:], 4) - pieces.origins
    reach = np.abs(offsets).max(axis=0)
    coeffs, dtype = in_float64(exact, reach, points), arithmetic_dtype(definition.dtype)
    if dtype != "float64":
        narrow = round_to(coeffs, dtype)
        allowed = _MAX_ROUNDINGS * FORMATS[dtype].roundoff * _largest(horner(coeffs, offsets))
        if (magnitude(narrow - coeffs, reach).max(axis=-1) <= allowed).all():
            coeffs = narrow
        else:
            dtype = "float64"
    modes = definition.modes
    stored_points = pieces.points if modes.arithmetic.ties_go_left else definition.points
    outside = "zero" if modes.outside == "clamp" else modes.outside
    return Definition(
        value_axes_last(coeffs), stored_points, definition.origins, dtype, Modes(outside)
    )


@keeping_subnormals()
@np.errstate(all="ignore")
def antiderivative(definition: Definition, accuracy: Accuracy) -> Definition:
    """The float64 table of the integral from the first finite point, or from 0 without one."""
    own, outside = Polynomials.of(definition, "antiderivative table"), definition.modes.outside
    pieces = own.with_pieces_beyond(outside) if outside == "clamp" else own
    local = pieces.about_left_ends()
    widths = np.diff(local.points)
    exact = np.insert(local.coeffs.astype(np.longdouble), terms := local.coeffs.shape[-1], 0, -1)
    exact[..., :-1] /= np.arange(terms, 0, -1)
    if outside == "periodic":
        # A mean that is only the table's error would leave a jump at the seam.
        mean = horner(exact, widths).sum(axis=-1) / widths.sum()
        _require_negligible(mean, own, accuracy)
        exact[..., -2] -= mean[..., None]
    exact[..., 1:, -1] = np.where(widths > 0, horner(exact, widths), 0).cumsum(axis=-1)[..., :-1]
    start = np.append(own.points[np.isfinite(own.points)], 0)[:1]
    exact[..., -1] -= local._replace(coeffs=exact).at(start)
    points = np.hstack([pieces.points[0], local.points[1:-1], pieces.points[-1]])
    integral = Polynomials(in_float64(exact, widths, local.points), points, local.origins)
    return integral.definition({"clamp": "extend", "zero": "clamp"}.get(outside, outside))


def _require_negligible(mean: Any, pieces: Polynomials, accuracy: Accuracy) -> None:
    offsets = np.linspace(pieces.points[:-1], pieces.points[1:], 4) - pieces.origins
    largest = _largest(horner(pieces.coeffs, offsets))
    allowed = np.minimum(accuracy.fitted(largest), _MAX_MEAN * largest)
    allowed += accuracy.rounding(_largest(magnitude(pieces.coeffs, offsets)))
    if (too_large := ~(np.abs(mean) <= allowed)).any():
        raise ValueError(
            f"this periodic table has a mean of {float(mean[too_large][0]):.6g}, so its "
            "antiderivative does not repeat, and no table can hold it; subtract the mean first"
        )


def _largest(values: Any) -> Any:
    """Each column's largest magnitude, from values at several places in each piece."""
    return np.abs(values).max(axis=(-2, -1))
