"""Algebra on a table's pieces: derivatives, and moving their origins."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.dtypes import arithmetic_dtype, round_to
from pypace._spec.floats import FORMATS
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNFITTED_FLOAT64_LOSS = 1e-10  # of the table's largest value, that `to_pwpa` may cost


def origins_of(definition: Definition) -> NDArray[np.float64]:
    origins = definition.origins
    return np.zeros(len(definition.coeffs)) if origins is None else origins.astype(np.float64)


def recentred(definition: Definition, origins: NDArray[Any]) -> NDArray[np.float64]:
    """The coefficients in powers of x - origins, by Taylor shift in extended precision."""
    coeffs = definition.coeffs.astype(np.longdouble)
    shift = origins.astype(np.longdouble) - origins_of(definition)
    moved = np.flatnonzero(shift)
    rows, shift = coeffs[moved], shift[moved]
    with np.errstate(all="ignore"):
        for stop in range(coeffs.shape[1], 1, -1):
            for k in range(1, stop):
                rows[:, k] += rows[:, k - 1] * shift
        coeffs[moved] = rows
        return coeffs.astype(np.float64)


def plain_pieces(definition: Definition, action: str) -> Definition:
    """The same piecewise polynomial without the hardware's roundings, and with ties going right."""
    if definition.modes.reduction is not None:
        raise ValueError(
            f"a range-reduced table is no piecewise polynomial of x, so it has no {action}; "
            "fit the function on a domain instead"
        )
    if not definition.modes.arithmetic.ties_go_left:
        return definition
    points = definition.points.astype(np.float64)
    points[1:-1] = np.nextafter(points[1:-1], np.inf)
    return Definition(definition.coeffs, points, None, definition.dtype)


@keeping_subnormals()
def derivative(definition: Definition, order: int) -> Definition:
    definition = plain_pieces(definition, "derivative table")
    if order == 0:
        return definition
    pieces, terms = definition.coeffs.shape
    exact = np.zeros((pieces, 1))
    with np.errstate(over="ignore", invalid="ignore"):
        if order < terms:
            exact = definition.coeffs[:, : terms - order].astype(np.float64)
            if order <= 100:
                exact *= [float(math.perm(k, order)) for k in range(terms - 1, order - 1, -1)]
            else:  # the factors alone would overflow
                return derivative(derivative(definition, 100), order - 100)
    dtype = arithmetic_dtype(definition.dtype)  # 16 bits would not hold the products
    if (np.isinf(round_to(exact, dtype)) & np.isfinite(exact)).any():
        dtype = "float64"
    result = replace(definition, coeffs=round_to(exact, dtype), dtype=dtype)
    return _zero_outside(result) if definition.modes.outside == "clamp" else result


def _zero_outside(definition: Definition) -> Definition:
    """Add a zero piece beyond each finite outer point, which stays inside, also as a float32."""
    points = definition.points.astype(np.float64)
    first, last = points[[0, -1]]
    below, above = round_to(points[[0, -1]], "float32").astype(np.float64)
    zero = len(definition.coeffs)  # the row that is appended below
    starts, rows = points[:-1].tolist(), list(range(zero))
    if -np.inf < below < first:
        starts[:0], rows[:0] = [below, np.nextafter(below, np.inf)], [0, zero]
    if -np.inf < first:
        starts[:0], rows[:0] = [-np.inf], [zero]
    if last < np.inf:
        starts, rows = [*starts, np.nextafter(last, np.inf)], [*rows, zero]
    if last < above < np.inf:
        starts, rows = [*starts, above, np.nextafter(above, np.inf)], [*rows, zero - 1, zero]
    return replace(
        definition,
        coeffs=np.pad(definition.coeffs, ((0, 1), (0, 0)))[rows],
        points=np.append(starts, np.inf),
        origins=np.append(origins_of(definition), 0)[rows],
    )


@keeping_subnormals()
def to_pwpa(
    definition: Definition, error: str | None, max_error: float | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    if definition.modes.arithmetic.is_hardware:
        raise ValueError("pwpa does not round as the hardware unit does; call the table itself")
    if definition.modes.reduction is not None:
        raise ValueError("pwpa has no range reduction; call the table itself, or fit on a domain")
    if definition.origins is None:
        return definition.coeffs.copy(), definition.points.copy()

    origins = origins_of(definition)
    coeffs = recentred(definition, np.zeros(origins.size))
    ends = np.stack([definition.points[:-1], definition.points[1:]]).astype(np.float64)
    ends = np.where(np.isfinite(ends), ends, origins)
    with np.errstate(all="ignore"):
        # Rounding errors are proportional to the sum of the terms' magnitudes.
        local = np.polyval(np.abs(definition.coeffs.T), np.abs(ends - origins).max(axis=0))
        plain = np.polyval(np.abs(coeffs.T), np.abs(ends).max(axis=0)) * (origins != 0)
        if error == "rel":
            size = np.abs(np.polyval(definition.coeffs.T, ends - origins)).min(axis=0)
            local, plain = local / size, plain / size
        own_loss = np.nanmax(local, initial=0) * _roundoff(definition.dtype)
        growth = np.nanmax(np.where(np.isfinite(local) & np.isnan(plain), np.inf, plain), initial=0)
    fitted_error = max_error or 0.0
    narrow = round_to(coeffs, definition.dtype)
    in_range = np.allclose(narrow, coeffs, rtol=_roundoff(definition.dtype), atol=0, equal_nan=True)
    if in_range and growth * _roundoff(definition.dtype) <= max(own_loss, fitted_error / 20):
        return narrow, definition.points.copy()

    loss, allowed = growth * _roundoff("float64"), max(fitted_error, own_loss)
    if definition.dtype == "float64":
        unfitted = own_loss / _roundoff("float64") * _UNFITTED_FLOAT64_LOSS
        allowed = max(fitted_error, 64 * own_loss) if error else unfitted
    if loss > allowed:
        worst = int(np.nan_to_num(plain, nan=np.inf).argmax())
        raise ValueError(
            f"in powers of x itself, piece {worst} (near x = {origins[worst]:.6g}) would err by "
            f"about {loss:.1g} even in float64; call the table itself, which keeps its origins"
        )
    return coeffs, definition.points.copy()


def _roundoff(dtype: str) -> float:
    return FORMATS[dtype].roundoff
