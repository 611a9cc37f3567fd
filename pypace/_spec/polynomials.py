"""Piecewise polynomials in float64, and ways to restate them that keep their digits.

Here a table's value axes V come first, so that whatever belongs to a piece broadcasts over them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.dtypes import round_to
from pypace._spec.floats import FORMATS, Floats
from pypace._spec.modes import Modes
from pypace._spec.shapes import require_within_limits

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    Indices = NDArray[np.intp]

# By how much a new form may multiply rounding errors. The common splines, up to degree 5, never
# need more than the second figure, so they keep their breakpoints.
_MAX_GROWTH = 16
_MAX_GROWTH_AT_LOW_DEGREE = 256


def horner(coeffs: NDArray[Any], offsets: ArrayLike) -> NDArray[Any]:
    """The values (*V, ..., N) of coeffs (*V, N, D+1) at offsets (..., N) from their origins."""
    spread = np.expand_dims(coeffs, tuple(range(-1 - np.ndim(offsets), -2)))
    return np.asarray(np.polyval(np.moveaxis(spread, -1, 0), np.asarray(offsets)))


def any_column(found: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """From (*V, N) to (N,)."""
    return np.asarray(found.any(axis=tuple(range(found.ndim - 1))))


def value_axes_first(coeffs: NDArray[Any]) -> NDArray[Any]:
    """From a table's (P, D+1, *V) to (*V, P, D+1)."""
    return np.moveaxis(coeffs, (0, 1), (-2, -1))


def value_axes_last(coeffs: NDArray[Any]) -> NDArray[Any]:
    return np.moveaxis(coeffs, (-2, -1), (0, 1))


def magnitude(coeffs: NDArray[Any], offsets: ArrayLike) -> NDArray[Any]:
    """The sum of the terms' magnitudes, which scales the rounding errors of `horner`."""
    return horner(np.abs(coeffs), np.abs(offsets))


def shifted(coeffs: NDArray[Any], origins: Floats, new_origins: ArrayLike) -> NDArray[Any]:
    """The same polynomials about new origins, in extended precision."""
    result = coeffs.astype(np.longdouble)
    shift = np.asarray(new_origins, np.longdouble) - origins
    moved = np.flatnonzero(shift)
    columns, shift = np.moveaxis(result[..., moved, :], -1, 0).copy(), shift[moved]
    for stop in range(len(columns) if moved.size else 0, 1, -1):
        for k in range(1, stop):
            columns[k] += columns[k - 1] * shift
    result[..., moved, :] = np.moveaxis(columns, 0, -1)
    return result


class Polynomials(NamedTuple):
    """A table's pieces without its dtype, modes and limits. The end pieces extend."""

    coeffs: NDArray[Any]  # (*V, P, D+1)
    points: Floats
    origins: Floats

    @classmethod
    def of(cls, definition: Definition, wanted: str) -> Polynomials:
        """The pieces of a table, with ties going right. `wanted` completes the refusal."""
        if definition.modes.reduction is not None:
            raise ValueError(
                f"a range-reduced table is no piecewise polynomial of x, so it has no {wanted}; "
                "fit the function on a domain instead"
            )
        points = definition.points.astype(np.float64)
        if definition.modes.arithmetic.ties_go_left:
            inner = points[1:-1]
            below_zero = (inner == 0) & np.signbit(inner)  # The hardware puts +0 above -0.
            inner[:] = np.where(below_zero, 0, np.nextafter(inner, np.inf))
        origins = np.zeros(points.size - 1) if definition.origins is None else definition.origins
        return cls(
            value_axes_first(definition.coeffs).astype(np.float64),
            points,
            origins.astype(np.float64),
        )

    def definition(self, outside: str) -> Definition:
        return Definition(
            value_axes_last(self.coeffs), self.points, self.origins, "float64", Modes(outside)
        )

    def at(self, x: Floats) -> Floats:
        piece = np.searchsorted(self.points[1:-1], x, side="right")
        return horner(self.coeffs[..., piece, :], x - self.origins[piece])

    def finite_points(self) -> Floats:
        """The points, with an infinite one replaced by a number a little beyond all the others."""
        ends, finite = self.points[[0, -1]], self.points[np.isfinite(self.points)]
        known = np.append(finite, self.origins[[0, -1]][np.isinf(ends)])
        low, high = known.min(), known.max()
        margin = max(min(high - low, 1) or 1, np.spacing(max(-low, high)))
        return np.nan_to_num(self.points, neginf=low - margin, posinf=high + margin)

    def with_pieces_beyond(self, outside: str, rounded_ends: bool = False) -> Polynomials:
        """The same function, with constant pieces in place of a mode that clamps or fills.

        With `rounded_ends`, an outer point stays inside once it is rounded to a narrower dtype.
        """
        if outside in ("extend", "periodic"):
            return self
        ends, count = self.points[[0, -1]], self.origins.size
        constants = np.zeros_like(self.coeffs[..., [0, 0], :])
        constants[..., -1] = (
            self.at(ends) if outside == "clamp" else np.nan if outside == "nan" else 0
        )
        below, above = count, count + 1  # These are the rows of the two constants.
        # Each pair is a piece's start and its row.
        before = [(-np.inf, below)] if np.isfinite(ends[0]) else []
        after = [(np.nextafter(ends[1], np.inf), above)] if np.isfinite(ends[1]) else []
        if rounded_ends and outside != "clamp":
            firsts, lasts = np.transpose([round_to(ends, name) for name in FORMATS])
            for x in np.unique(firsts[np.isfinite(firsts) & (firsts < ends[0])]):
                before += [(x, 0), (np.nextafter(x, np.inf), below)]
            for x in np.unique(lasts[np.isfinite(lasts) & (lasts > ends[1])]):
                after += [(x, count - 1), (np.nextafter(x, np.inf), above)]
        own = np.column_stack([self.points[:-1], np.arange(count)])
        starts, rows = np.vstack([*before, own, *after]).T
        return Polynomials(
            np.concatenate([self.coeffs, constants], axis=-2)[..., rows.astype(np.intp), :],
            np.append(starts, np.inf),
            np.append(self.origins, np.where(np.isfinite(ends), ends, 0))[rows.astype(np.intp)],
        )

    def about_left_ends(self) -> Polynomials:
        """The same function on `finite_points`, with each origin at its piece's left end."""
        points = self.finite_points()
        # Without a floor, a polynomial that is zero at its origin would be split for ever.
        floor = np.minimum(np.diff(points), 1)

        def expand(piece: Indices, x: Floats) -> NDArray[Any]:
            return shifted(self.coeffs[..., piece, :], self.origins[piece], x)

        def size(piece: Indices, x: Floats) -> Floats:
            distance = np.maximum(np.abs(x - self.origins[piece]), floor[piece])
            return magnitude(self.coeffs[..., piece, :], distance)

        return split_until_accurate(points, expand, size, self.origins)


def split_until_accurate(
    points: Floats,
    expand: Callable[[Indices, Floats], NDArray[Any]],
    size: Callable[[Indices, Floats], Floats],
    least_at: Floats,
) -> Polynomials:
    """Pieces in powers of the distance from their left ends, halved wherever that loses digits.

    Args:
        points: (P+1,) and finite.
        expand: Gives the coefficients (*V, N, D+1) of some pieces about some x, in high precision.
        size: Gives the scale (*V, N) of the rounding errors that they had at some x to begin with.
        least_at: (P,), where each piece's `size` is least.
    """
    piece, low, high = np.arange(points.size - 1), points[:-1], points[1:]
    kept, count = [], piece.size
    while piece.size:
        coeffs, middle = expand(piece, low), low / 2 + high / 2
        split = np.zeros(piece.size, bool)
        growth = _MAX_GROWTH_AT_LOW_DEGREE if coeffs.shape[-1] <= 6 else _MAX_GROWTH
        for x in (least_at[piece].clip(low, high), high):
            split |= any_column(magnitude(coeffs, x - low) > growth * size(piece, x))
        split &= (low < middle) & (middle < high)
        kept.append((piece[~split], low[~split], coeffs[..., ~split, :]))
        piece = np.tile(piece[split], 2)
        low, high = np.append(low[split], middle[split]), np.append(middle[split], high[split])
        if piece.size:
            require_within_limits(count := count + piece.size // 2, coeffs.shape[-1] - 1)
    pieces, lows, parts = zip(*kept, strict=True)
    order = np.lexsort((low := np.concatenate(lows), np.concatenate(pieces)))
    points, coeffs = np.append(low[order], points[-1]), np.concatenate(parts, -2)[..., order, :]
    return Polynomials(in_float64(coeffs, np.diff(points), points), points, points[:-1])


def in_float64(coeffs: NDArray[Any], reach: Floats, near: Floats) -> Floats:
    """Rounds extended coefficients, and refuses those whose overflow or underflow would show."""
    rounded = coeffs.astype(np.float64)
    allowed = 4 * FORMATS["float64"].roundoff * magnitude(coeffs, reach) + FORMATS["float64"].least
    overflowed = (np.isinf(rounded) & np.isfinite(coeffs)).any(axis=-1)
    if (lost := any_column(overflowed | (magnitude(rounded - coeffs, reach) > allowed))).any():
        raise ValueError(
            f"the piece at x = {near[lost.argmax()]:.6g} needs coefficients beyond float64's "
            "range; rescale x or the values"
        )
    return rounded
