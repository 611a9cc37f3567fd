"""Panels: short intervals on which f is interpolated by a polynomial of degree 15."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from pypace._spec.shapes import MAX_PIECES
from pypace._spec.subnormals import LEAST_DOUBLE
from pypace._table import Table
from pypace.fitting._pieces import chebyshev_in_powers, to_unit_interval
from pypace.fitting._types import EPSILON, Floats, Function, Indices, Mask

TERMS = 16
FINEST_FLOATS = 64  # A panel with no more floats than this is never split.
RESOLVED = 64 * EPSILON  # A residual below this, relative to |f|, is rounding.

NODES = chebyshev.chebpts2(TERMS)
_TO_COEFFS = np.linalg.inv(chebyshev.chebvander(NODES, TERMS - 1)).T
_TO_SLOPES = chebyshev.chebval(NODES, chebyshev.chebder(np.eye(TERMS)))
_TO_POWERS = np.vstack(chebyshev_in_powers(np.ones(1), np.zeros(1), TERMS))


class Panels(NamedTuple):
    low: Floats
    high: Floats
    middle: Floats
    """The middle of the nodes, which may reach a little past the panel."""
    half: Floats
    """How far the nodes reach from their middle."""
    coeffs: Floats  # (N, TERMS) in Chebyshev's basis, relative to `size`
    size: Floats
    """The size of |f|."""
    least: Floats
    """The least |f| at the nodes, relative to `size`, or 0 if f changes sign."""
    residual: Floats
    """The largest of the last coefficients."""
    floats: Floats
    """How many floats the panel holds."""

    def take(self, rows: Indices | Mask | slice) -> "Panels":
        return Panels(*(field[rows] for field in self))

    @property
    def rounding(self) -> Floats:
        """The residual that f's and x's own rounding can explain."""
        rounded_nodes = np.minimum(2 * np.abs(self.coeffs[:, 1:]).sum(axis=1) / self.floats, 0.5)
        return np.asarray(RESOLVED + rounded_nodes + 100 * LEAST_DOUBLE / self.size)

    @property
    def straight(self) -> Mask:
        return np.asarray(np.abs(self.coeffs[:, 2:]).max(axis=1) <= RESOLVED)


def join(parts: list[Panels]) -> Panels:
    return Panels(*map(np.concatenate, zip(*parts, strict=True)))


def interpolate(
    f: Function, low: Floats, high: Floats, start: Floats, stop: Floats, scale: float
) -> Panels:
    """The panels [low, high], with nodes on [start, stop]. No size is less than `scale`."""
    middle, half = start + (stop - start) / 2, (stop - start) / 2
    x = (middle[:, None] + half[:, None] * NODES).clip(start[:, None], stop[:, None])
    x[:, 0], x[:, -1] = start, stop
    y = f(x)
    size = np.maximum(np.abs(y).max(axis=1), max(scale, LEAST_DOUBLE))
    floats = (high - low) / np.spacing(np.maximum(np.abs(low), np.abs(high)))
    base = y[:, TERMS // 2, None]  # Subtracting this first keeps the last bits.
    coeffs = (y / size[:, None] - base / size[:, None]) @ _TO_COEFFS
    # Undo the rounding of the nodes, to first order.
    misplaced = (
        np.nan_to_num((x - middle[:, None]) / half[:, None] - NODES) * (floats > 2**20)[:, None]
    )
    coeffs -= (coeffs @ _TO_SLOPES * misplaced) @ _TO_COEFFS
    coeffs[:, :1] += base / size[:, None]
    least = np.maximum(y.min(axis=1), -y.max(axis=1)).clip(0) / size
    return Panels(
        low, high, middle, half, coeffs, size, least, np.abs(coeffs[:, -3:]).max(axis=1), floats
    )


def end_values(panels: Panels, order: int) -> Floats:
    """Each polynomial's derivative of this order at its panel's two ends, as (2, N)."""
    t = to_unit_interval(
        np.array(panels[:2]), panels.middle - panels.half, panels.middle + panels.half
    )
    values = chebyshev.chebval(t, chebyshev.chebder(panels.coeffs.T, order), tensor=False)
    return np.asarray(values * panels.size / panels.half**order)


def stand_in(f: Function, panels: Panels) -> Function:
    """A quick copy of f: the polynomials of these sorted panels, and f itself between them."""
    coeffs = np.where(np.abs(panels.coeffs) > EPSILON / 2, panels.coeffs, 0)
    terms = 1 + np.flatnonzero(np.append(True, coeffs[:, 1:].any(axis=0)))[-1]
    powers = (coeffs @ _TO_POWERS)[:, :terms] * panels.size[:, None]
    local = powers.copy()
    for k in range(1, terms):  # Divide step by step, since the powers of `half` may overflow.
        local[:, k:] /= panels.half[:, None]
    representable = np.isfinite(local) & ((np.abs(local) > 1e-290) | (powers == 0))
    kept = np.flatnonzero(representable.all(axis=1))
    points = np.union1d(panels.low[kept], panels.high[kept])
    if not 1 < points.size <= MAX_PIECES:
        return f
    rows = np.searchsorted(points, panels.low[kept])
    coeffs, origins = np.full((points.size - 1, terms), np.nan), np.zeros(points.size - 1)
    coeffs[rows], origins[rows] = local[kept, ::-1], panels.middle[kept]
    table = Table(coeffs, points, origins=origins, outside="nan")
    last = points[-1]  # The table would use its last piece here, though f may jump.

    def function(x: Floats) -> Floats:
        y: Floats = table(x)
        if (gaps := np.isnan(y) | (x == last)).any():
            unique, inverse = np.unique(x[gaps], return_inverse=True)
            y[gaps] = f(unique)[inverse]
        return y

    return function
