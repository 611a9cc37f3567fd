"""Tables to and from SciPy's piecewise polynomials."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pypace._spec.definition import Definition
from pypace._spec.floats import Floats
from pypace._spec.polynomials import (
    Polynomials,
    any_column,
    split_until_accurate,
    value_axes_first,
    value_axes_last,
)
from pypace._spec.shapes import require_within_limits
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pypace._spec.polynomials import Indices

_FITPACK_OUTSIDE = ("extend", "zero", "nan", "clamp")
"""The mode for each value of SciPy's `ext`. NaN stands for its "raise"."""


@keeping_subnormals()
@np.errstate(all="ignore")
def from_scipy(spline: Any) -> Definition:
    from scipy import interpolate

    if isinstance(spline, interpolate.UnivariateSpline):
        knots, controls = spline.get_knots(), spline.get_coeffs()
        degree = controls.size - knots.size + 1
        pieces = _from_bspline(np.pad(knots, degree, "edge"), controls, degree, keep_ends=False)
        return pieces.definition(_FITPACK_OUTSIDE[spline.ext])
    is_tuple = isinstance(spline, tuple | list) and len(spline) == 3
    if is_tuple:
        spline = interpolate.BSpline(spline[0], np.transpose(spline[1]), spline[2])
    if not isinstance(spline, interpolate.PPoly | interpolate.BPoly | interpolate.BSpline):
        raise TypeError(
            "expected a SciPy PPoly, BPoly, BSpline or UnivariateSpline, or a tuple (t, c, k), "
            f"not {type(spline).__name__}"
        )
    if np.iscomplexobj(spline.c):
        raise TypeError(f"the spline has dtype {spline.c.dtype}; expected real values")
    extrapolate = spline.extrapolate
    outside = "periodic" if extrapolate == "periodic" else "extend" if extrapolate else "nan"
    if isinstance(spline, interpolate.BSpline):
        return _from_bspline(spline.t, spline.c, spline.k, not is_tuple).definition(outside)

    coeffs = value_axes_first(np.asarray(spline.c, np.float64).swapaxes(0, 1))
    points, degree = np.asarray(spline.x, np.float64), coeffs.shape[-1] - 1
    require_within_limits(points.size - 1, degree)
    origins = points[:-1]
    if descending := points[0] > points[-1]:
        coeffs, points, origins = coeffs[..., ::-1, :], points[::-1], origins[::-1]
    if isinstance(spline, interpolate.BPoly):
        # Bernstein's basis is that of B-splines whose knots all lie at the piece's two ends.
        knots = sliding_window_view(points, 2).repeat(degree, axis=1)
        pieces = _from_controls(points, knots, coeffs[..., ::-1] if descending else coeffs)
    else:
        pieces = Polynomials(coeffs, points, origins)
    return (_with_ties_left(pieces, outside) if descending else pieces).definition(outside)


def _from_bspline(knots: Any, controls: Any, degree: int, keep_ends: bool) -> Polynomials:
    """With `keep_ends` an empty interval at an end stays, because `BSpline` extrapolates it."""
    knots, controls = np.asarray(knots, np.float64), np.asarray(controls, np.float64)
    points = knots[degree : knots.size - degree]
    used = np.diff(points) > 0
    used[[0, -1]] |= keep_ends
    piece = np.flatnonzero(used)
    require_within_limits(piece.size, degree)
    return _from_controls(
        np.append(points[piece], points[-1]),
        knots[piece[:, None] + np.arange(1, 2 * degree + 1)],
        value_axes_first(controls[piece[:, None] + np.arange(degree + 1)]),
    )


def _from_controls(points: Floats, knots: Floats, controls: Floats) -> Polynomials:
    """A B-spline's pieces, from the knots (P, 2D) and control values (*V, P, D+1) around each."""
    degree = controls.shape[-1] - 1
    sizes = np.abs(controls).max(axis=-1)

    def expand(piece: Indices, origins: Floats) -> NDArray[Any]:
        """De Boor's algorithm, run on polynomials in x - origins rather than on numbers."""
        around = knots[piece].astype(np.longdouble)[..., None]
        blends = controls[..., piece, :].astype(np.longdouble)[..., None]
        for step in range(degree):
            low, high = around[:, step:degree], around[:, degree : 2 * degree - step]
            slopes = np.diff(blends, axis=-2) / (high - low)
            values = blends[..., :-1, :] + slopes * (origins[:, None, None] - low)
            blends = np.insert(slopes, step + 1, 0, axis=-1)
            blends[..., 1:] += values
        is_empty = (points[piece] == points[piece + 1]) & (degree > 0)  # SciPy gives 0 there
        return np.where(is_empty[:, None], 0, blends[..., 0, :])

    return split_until_accurate(points, expand, lambda piece, _: sizes[..., piece], points[:-1])


def _with_ties_left(pieces: Polynomials, outside: str) -> Polynomials:
    """Moves each point up by one float. With descending breakpoints, ties go to the lower piece."""
    coeffs, points, origins = pieces.coeffs, pieces.points.copy(), pieces.origins
    low, high = points[[0, -1]]
    if outside != "extend":  # Empty pieces at the top serve only to extrapolate.
        count = int(np.searchsorted(points, high))
        coeffs, origins, points = coeffs[..., :count, :], origins[:count], points[: count + 1]
    points[1:-1] = np.nextafter(points[1:-1], np.inf)
    points[-1] = max(points[-2:])
    if outside == "periodic":  # SciPy wraps into (low, high], so low itself gets high's value
        wrapped = Polynomials(coeffs, points, origins).at(points[-1:])
        coeffs, origins = np.insert(coeffs, 0, 0, axis=-2), np.append(low, origins)
        coeffs[..., :1, -1] = wrapped
        points = np.insert(points, 1, np.nextafter(low, np.inf))
    return Polynomials(coeffs, points, origins)


@keeping_subnormals()
@np.errstate(all="ignore")
def to_scipy(definition: Definition) -> Any:
    from scipy.interpolate import PPoly

    pieces, outside = Polynomials.of(definition, "SciPy form"), definition.modes.outside
    if outside != "nan" or np.isinf(pieces.points[[0, -1]]).any():
        pieces = pieces.with_pieces_beyond(outside)
        outside = "periodic" if outside == "periodic" else "extend"
    # SciPy forms each power of x by itself, so a zero coefficient cannot keep one from overflowing.
    highest = np.append(any_column(pieces.coeffs[..., :-1] != 0), True).argmax()
    coeffs, points, _ = pieces._replace(coeffs=pieces.coeffs[..., highest:]).about_left_ends()
    if (overflows := np.isinf(np.diff(points) ** (coeffs.shape[-1] - 1))).any():
        raise ValueError(
            "SciPy's powers of x would overflow in the piece at "
            f"x = {points[overflows.argmax()]:.6g}; rescale x"
        )
    extrapolate = {"extend": True, "nan": False}.get(outside, outside)
    return PPoly(value_axes_last(coeffs).swapaxes(0, 1), points, extrapolate)
