"""The inverse of a monotone table.

The table is cut into runs that only rise or only fall, in which bisection finds the x for any y.
Polynomials interpolate that function, and are halved until they are close enough to it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pypace._spec.accuracy import Accuracy
from pypace._spec.definition import Definition
from pypace._spec.floats import FORMATS, Floats
from pypace._spec.polynomials import Polynomials, horner, magnitude
from pypace._spec.shapes import require_within_limits
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from pypace._spec.polynomials import Indices

_ROUNDING = 8 * FORMATS["float64"].roundoff
_MARGIN = 1.25  # This allows for larger errors between the places that are measured.
_COARSEST = 1e-4
"""The largest default error, as a share of the table's rise, however noisy its samples were."""


class _Runs:
    """A rising table as runs that do not turn. It may fall back a little, or jump."""

    def __init__(self, pieces: Polynomials) -> None:
        from scipy.interpolate import PPoly

        local = pieces.about_left_ends()
        turns = PPoly(local.coeffs.T, local.points).derivative().roots(False, False)
        points = np.union1d(local.points, turns[np.isfinite(turns)])
        piece = np.searchsorted(pieces.points[1:-1], points[:-1], side="right")
        self.pieces = Polynomials(pieces.coeffs[piece], points, pieces.origins[piece])
        self.x = np.stack([points[:-1], points[1:]])  # These are the two ends of each run.
        self.y = horner(self.pieces.coeffs, self.x - self.pieces.origins)
        self.sizes = magnitude(self.pieces.coeffs, self.x - self.pieces.origins).max(axis=0)
        self.tops = np.maximum.accumulate(self.y.max(axis=0))

    def reaching(self, y: Floats) -> Indices:
        return np.searchsorted(self.tops[:-1], y)

    def solve(self, y: Floats) -> Floats:
        """The first x at which the table reaches each y."""
        run = self.reaching(y.ravel())
        coeffs, origins = np.asfortranarray(self.pieces.coeffs[run]), self.pieces.origins[run]
        low, high = self.x[0, run], self.x[1, run]
        high = np.where(self.y[0, run] >= y.ravel(), low, high)
        for _ in range(64):
            middle = low / 2 + high / 2
            reached = horner(coeffs, middle - origins) >= y.ravel()
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return np.asarray(high).reshape(y.shape)


@keeping_subnormals()
@np.errstate(all="ignore")
def inverse(
    definition: Definition, accuracy: Accuracy, tol: float | None
) -> tuple[Definition, float]:
    """The inverse's float64 table, and its largest error."""
    pieces, is_line = _invertible_part(definition)
    sign = 1 if np.diff(pieces.at(pieces.points[[0, -1]])) >= 0 else -1
    runs = _Runs(pieces._replace(coeffs=sign * pieces.coeffs))
    _require_rising(runs, accuracy, sign)
    found, error = _approximate(runs, accuracy, tol)
    if tol is not None and error > tol:
        raise ValueError(f"tol={tol:g} is below what rounding lets the inverse reach: {error:.2g}")
    found = _with_ends(found, runs, is_line, accuracy)
    if sign < 0:
        signs = (-1.0) ** np.arange(found.coeffs.shape[1])[::-1]
        found = Polynomials(found.coeffs[::-1] * signs, -found.points[::-1], -found.origins[::-1])
    outside = "clamp" if definition.modes.outside == "clamp" else "nan"
    return found.definition(outside), error


def _invertible_part(definition: Definition) -> tuple[Polynomials, list[bool]]:
    """The table between finite points, and whether it goes on as a line below and above them."""
    modes, pieces = definition.modes, Polynomials.of(definition, "inverse table")
    if shape := definition.value_shape:
        raise ValueError(f"the table's values have shape {shape}; only scalars have an inverse")
    if modes.outside == "periodic":
        raise ValueError("a periodic table repeats its values, so it has no inverse")
    if not (finite := np.isfinite(pieces.coeffs).all(axis=1)).all():
        raise ValueError(f"piece {finite.argmin()} is not finite, so the table has no inverse")
    ends, points = pieces.points[[0, -1]], pieces.finite_points()
    goes_on = np.isinf(ends) | (modes.outside == "extend") & (points[[1, -2]] != points[[0, -1]])
    is_line = goes_on & ~pieces.coeffs[[0, -1], :-2].any(axis=1)
    # A curve that goes on for ever is followed as far as it was fitted, or not at all.
    known = np.array(modes.domain or ends)
    known = np.where(np.isfinite(known), known, pieces.points[[1, -2]])
    low, high = np.where(is_line, points[[0, -1]], known)
    if not low < high:
        raise ValueError("the table has no finite interval to invert; give it finite outer points")
    return pieces._replace(points=np.hstack([low, points[1:-1].clip(low, high), high])), [*is_line]


def _require_rising(runs: _Runs, accuracy: Accuracy, sign: int) -> None:
    x, y = runs.x.T.ravel(), runs.y.T.ravel()
    rounding = accuracy.rounding(np.pad(runs.sizes, 1, "edge"))
    rounding = np.maximum(np.maximum(rounding[:-2], rounding[2:]), rounding[1:-1]).repeat(2)
    fitted, tops = accuracy.fitted(y), np.maximum.accumulate(y)
    if (fallen := tops - y > 2 * (fitted + rounding)).any():
        last = int(fallen.argmax())
        first = last - int(y[last::-1].argmax())
        raise ValueError(
            f"the table turns at x = {x[first]:.6g}, so it has no inverse: it goes back from "
            f"{sign * y[first]:.6g} there to {sign * y[last]:.6g} at x = {x[last]:.6g}"
        )
    # A fit may flatten what rises too slowly for it to follow, but an exact table may not.
    is_flat = ~runs.pieces.coeffs[:, :-1].any(axis=1) & (np.max(fitted) <= rounding.max())
    if y[-1] - y[0] <= 2 * np.max(fitted + rounding):
        is_flat[:] = True
    if is_flat.any():
        low, high = runs.x[:, is_flat.argmax()]
        raise ValueError(
            f"the table is flat from x = {low:.6g} to {high:.6g}, so it has no inverse"
        )


def _approximate(runs: _Runs, accuracy: Accuracy, tol: float | None) -> tuple[Polynomials, float]:
    """Pieces from the table's first value to its highest, and their largest error."""
    ends = np.array([runs.y[0, 0], runs.tops[-1]])
    breaks = np.unique(np.maximum.accumulate(runs.y.T.ravel()))
    # Every run gets probes, so that none is missed.
    probes = np.linspace(breaks[:-1], breaks[1:], 4)[1:].T.ravel()
    probed = runs.solve(probes)
    rise, width = ends[1] - ends[0], np.ptp(runs.x)
    relative_error = tol / width if tol else np.max(accuracy.fitted(ends)) / rise
    degree = 3 if relative_error > 1e-6 else 5 if relative_error > 1e-10 else 7
    degree = degree if runs.pieces.coeffs[:, :-2].any() else 1

    def misses(y: Floats, x: Floats, guess: Floats) -> tuple[Floats, Floats]:
        """How far a guess is from x, and by how much that and its value's error are too large."""
        errors, rounding = np.abs(guess - x), _ROUNDING * np.abs(x)
        allowed = _ROUNDING * runs.sizes[runs.reaching(y)]
        if tol is None:
            allowed = allowed + np.minimum(accuracy.fitted(y) / 4, _COARSEST * rise)
        in_y = np.abs(runs.pieces.at(guess.ravel()).reshape(y.shape) - y) - allowed
        return errors, np.minimum(errors - np.maximum((tol or 0) / _MARGIN, rounding), in_y)

    low, high, kept, error = ends[:1], ends[1:], [], 0.0
    while low.size:
        coeffs, origins, y, x = _interpolate(runs, low, high, degree)
        errors, excess = (each.max(axis=0) for each in misses(y, x, horner(coeffs, y - origins)))
        piece = np.searchsorted(high[:-1], probes)
        inside = (low[piece] < probes) & (probes <= high[piece])
        piece, y = piece[inside], probes[inside]
        found = misses(y, probed[inside], horner(coeffs[piece], y - origins[piece]))
        for largest, more in zip((errors, excess), found, strict=True):
            np.maximum.at(largest, piece, more)

        middle = low / 2 + high / 2
        nearest = breaks[np.rint(np.interp(middle, breaks, np.arange(breaks.size))).astype(np.intp)]
        middle = np.where((low < nearest) & (nearest < high), nearest, middle)
        split = ~(excess <= 0) & (low < middle) & (middle < high)
        kept.append((coeffs[~split], low[~split], origins[~split]))
        error = max(error, errors[~split].max(initial=0))
        low, high = (np.sort([each[split], middle[split]], axis=None) for each in (low, high))
        require_within_limits(sum(len(each[0]) for each in kept) + low.size, degree)
    coeffs, low, origins = (np.concatenate(parts) for parts in zip(*kept, strict=True))
    order = low.argsort()
    # A jump's own y belongs to the piece on its left, as it does in `solve`.
    points = np.hstack([ends[0], np.nextafter(low[order][1:], np.inf), ends[1]])
    return Polynomials(coeffs[order], points, origins[order]), float(error * _MARGIN)


def _interpolate(
    runs: _Runs, low: Floats, high: Floats, degree: int
) -> tuple[Floats, Floats, Floats, Floats]:
    """Coefficients and origins through Chebyshev's points, and (y, x) at four times as many."""
    origins, half = low / 2 + high / 2, high / 2 - low / 2
    t = np.polynomial.chebyshev.chebpts2(4 * degree + 1)
    y = (origins + half * t[:, None]).clip(np.nextafter(low, np.inf), high)
    x = runs.solve(y)
    middle = x[2 * degree]  # Subtracting this first keeps the last bits.
    coeffs = np.linalg.solve(np.vander(t[::4]), x[::4] - middle).T
    coeffs = np.nan_to_num(coeffs / np.vander(half, degree + 1), posinf=0, neginf=0)
    coeffs[:, -1] += middle
    return coeffs, origins, y, x


def _with_ends(
    found: Polynomials, runs: _Runs, is_line: list[bool], accuracy: Accuracy
) -> Polynomials:
    """Adds a piece at each end: the inverse of a sloping line, or else a short constant.

    The constant covers the table's error, so that the function's own end values have an inverse.
    """
    y, slopes = found.points[[0, -1]], runs.pieces.coeffs[[0, -1], -2:-1].sum(axis=1)
    sloping = is_line & (slopes > 0)
    rows = np.zeros((2, found.coeffs.shape[1]))
    rows[:, -2], rows[:, -1] = np.where(sloping, 1 / slopes, 0), runs.pieces.points[[0, -1]]
    reach = np.where(sloping, np.inf, accuracy.fitted(y) + accuracy.rounding(runs.sizes[[0, -1]]))
    return Polynomials(
        np.vstack([rows[0], found.coeffs, rows[1]]),
        np.hstack([y[0] - reach[0], found.points, y[1] + reach[1]]),
        np.hstack([y[0], found.origins, y[1]]),
    )
