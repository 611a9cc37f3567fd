"""Tables to and from SciPy's piecewise polynomials."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pypace._spec.algebra import origins_of, plain_pieces, recentred
from pypace._spec.definition import Definition
from pypace._spec.modes import Modes
from pypace._spec.subnormals import keeping_subnormals


@keeping_subnormals()
def from_scipy(spline: Any) -> Definition:
    from scipy import interpolate

    if not isinstance(spline, interpolate.PPoly | interpolate.BPoly | interpolate.BSpline):
        raise TypeError(f"expected a SciPy PPoly, BPoly or BSpline, not {type(spline).__name__}")
    if np.iscomplexobj(spline.c):
        raise TypeError(f"the spline has dtype {spline.c.dtype}; expected real values")
    is_bspline = isinstance(spline, interpolate.BSpline)
    if value_shape := spline.c.shape[1 if is_bspline else 2 :]:
        raise ValueError(f"the spline's values have shape {value_shape}; expected scalars")
    extrapolate = spline.extrapolate
    outside = "periodic" if extrapolate == "periodic" else "extend" if extrapolate else "nan"

    if is_bspline:
        points = np.unique(spline.t[spline.k : len(spline.t) - spline.k]).astype(np.float64)
        orders = range(spline.k, -1, -1)
        columns = [spline(points[:-1], nu, extrapolate=True) / math.factorial(nu) for nu in orders]
        return Definition(np.column_stack(columns), points, points[:-1], "float64", Modes(outside))
    if isinstance(spline, interpolate.BPoly):
        spline = interpolate.PPoly.from_bernstein_basis(spline)
    coeffs, points = spline.c.T.astype(np.float64), spline.x.astype(np.float64)
    if points[0] <= points[-1]:
        return Definition(coeffs, points, points[:-1], "float64", Modes(outside))

    # Descending breakpoints: a tie goes to the lower piece, so each point moves up by one float.
    coeffs, origins, points = coeffs[::-1], points[-2::-1], points[::-1].copy()
    low, high = points[[0, -1]]
    if outside != "extend":  # empty pieces at the top serve only to extrapolate
        count = int(np.searchsorted(points, high))
        coeffs, origins, points = coeffs[:count], origins[:count], points[: count + 1]
    points[1:-1] = np.nextafter(points[1:-1], np.inf)
    points[-1] = max(points[-2:])
    if outside == "periodic":  # SciPy wraps into (low, high], so low itself gets high's value
        wrapped = np.append(np.zeros(coeffs.shape[1] - 1), spline(high))
        coeffs, origins = np.vstack([wrapped, coeffs]), np.append(low, origins)
        points = np.insert(points, 1, np.nextafter(low, np.inf))
    return Definition(coeffs, points, origins, "float64", Modes(outside))


@keeping_subnormals()
def to_scipy(definition: Definition) -> Any:
    from scipy.interpolate import PPoly

    definition = plain_pieces(definition, "SciPy form")
    points = definition.points.astype(np.float64)
    bounded = np.isfinite(points[[0, -1]])
    finite = points[np.isfinite(points)] if np.isfinite(points).any() else np.zeros(1)
    # SciPy's breakpoints are finite; it extrapolates from there.
    if not bounded[0]:
        points[0] = finite[0] - max(1, np.spacing(abs(finite[0])))
    if not bounded[1]:
        points[-1] = finite[-1] + max(1, np.spacing(abs(finite[-1])))
    coeffs = recentred(definition, points[:-1])
    outside = definition.modes.outside
    if outside in ("extend", "periodic") or (outside == "nan" and bounded.all()):
        return PPoly(coeffs.T, points, {"extend": True, "nan": False}.get(outside, outside))

    # What SciPy has no mode for becomes a constant piece beyond each finite end.
    beyond = np.zeros((2, coeffs.shape[1]))
    if outside == "clamp":
        last = np.polyval(definition.coeffs[-1], points[-1] - origins_of(definition)[-1])
        beyond[:, -1] = coeffs[0, -1], last
    else:
        beyond[:, -1] = np.nan
        points[-1] = np.nextafter(points[-1], np.inf)
    if bounded[0]:
        coeffs, points = np.vstack([beyond[0], coeffs]), np.append(points[0] - 1, points)
    if bounded[1]:
        coeffs, points = np.vstack([coeffs, beyond[1]]), np.append(points, points[-1] + 1)
    return PPoly(coeffs.T, points, True)
