"""Least-squares pieces that meet, with points (knots) that are free to move.

Each piece has its own Chebyshev coefficients, and Lagrange multipliers make the pieces meet. That
banded system also tells how each knot should move, and what it is worth.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg import lapack

from pypace.fitting._pieces import Pieces, to_unit_interval
from pypace.fitting._types import EPSILON, Floats, Indices, Mask
from pypace.fitting.samples._samples import Samples

_REACH = 0.45  # A knot may go this share of the way to its neighbour in one step.
_JOLTS = 12
_MAX_SWING = 1.5
"""How far a piece may swing between the samples, in spreads of y, before it counts as wild."""
_NARROW = 0.25  # A piece is narrow below this share of the average number of samples.
_NARROW_COST = 6.0
"""A narrow piece's cost, in variances of the noise, for each factor of e below `_NARROW`."""


@cache
def _end_derivatives(terms: int) -> Floats:
    """At [end, order, k], that derivative of T_k at t = -1 or t = 1."""
    orders = [chebyshev.chebder(np.eye(terms), order) for order in range(terms)]
    return np.array([[chebyshev.chebval(t, each) for each in orders] for t in (-1, 1)])


class _NormalEquations(NamedTuple):
    """Each piece's own least-squares problem."""

    basis: Any  # (D+1, N), at the samples
    scale: Floats  # (P, 1): a coefficient over its unknown, so that all pieces weigh alike
    gram: Floats  # (P, D+1, D+1)
    sides: Floats  # (P, D+1, C)


@dataclass(frozen=True)
class Spline:
    """The least-squares pieces between `points`, continuous up to derivative `smooth`."""

    samples: Samples
    points: Floats
    degree: int
    smooth: int
    all_x: Floats
    """The x of the distinct samples that `samples` stand for."""
    narrow_cost: float = _NARROW_COST

    def on(self, points: Floats) -> "Spline":
        return replace(self, points=points)

    def starved(self, points: Floats) -> Any:
        """Which pieces between these points hold too few samples to decide them."""
        return (_counts(self.all_x, points) < self.degree - self.smooth) | (np.diff(points) <= 0)

    @cached_property
    def counts(self) -> Indices:
        """How many of `samples` each piece holds."""
        return _counts(self.samples.x, self.points)

    @cached_property
    def _normal(self) -> _NormalEquations:
        samples, counts, terms = self.samples, self.counts, self.degree + 1
        low, high = self.points[:-1].repeat(counts), self.points[1:].repeat(counts)
        basis = chebyshev.chebvander(to_unit_interval(samples.x, low, high), 2 * self.degree).T
        weighted = np.vstack([basis, *(basis[:terms] * y for y in samples.y)]) * samples.weights
        sums = np.zeros((counts.size, len(weighted)))
        sums[counts > 0] = np.add.reduceat(weighted, (counts.cumsum() - counts)[counts > 0], 1).T
        scale = np.where(counts > 0, sums[:, 0], samples.weights.min())[:, None] ** -0.5
        k = np.arange(terms)
        # This uses T_i T_j = (T_(i+j) + T_|i-j|) / 2.
        gram = (sums[:, k + k[:, None]] + sums[:, abs(k - k[:, None])]) / 2
        gram = gram * scale[..., None] ** 2 + np.diag(4 * EPSILON * (k + 1))
        sides = (sums[:, len(basis) :] * scale).reshape(counts.size, -1, terms).swapaxes(1, 2)
        return _NormalEquations(basis[:terms], scale, gram, sides)

    @cached_property
    def _jumps(self) -> Floats:
        """At [knot, order], the row that gives that derivative's jump from the two pieces.

        The unit of x is half the narrower piece's width.
        """
        widths, scale = np.diff(self.points), self._normal.scale[..., None]
        least, order = np.minimum(widths[:-1], widths[1:]), np.arange(self.degree + 1)
        start, end = _end_derivatives(self.degree + 1)
        left, right = ((least / each)[:, None] ** order for each in (widths[:-1], widths[1:]))
        return np.dstack(
            [end * left[..., None] * scale[:-1], -start * right[..., None] * scale[1:]]
        )

    def _solve(self, sides: Floats, give: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """The unknowns (P, D+1, N) and multipliers for right sides (P, D+1, N).

        `give` lets the highest continuous derivative jump, by that much for a unit of multiplier.
        """
        gram, joins = self._normal.gram, self._jumps[:, : self.smooth + 1]
        pieces, terms, _ = gram.shape
        sizes = np.abs(joins).max(axis=2)
        joins, block = joins / sizes[..., None], terms + self.smooth + 1
        # A block's columns meet the rows of the joins before it, its own, and the next piece's.
        columns = np.zeros((pieces, block, 3 * block))
        columns[:, :terms, block : block + terms] = gram
        columns[:-1, terms:, block : block + terms] = joins[..., :terms]
        columns[:-1, terms:, 2 * block : 2 * block + terms] = joins[..., terms:]
        columns[:-1, :terms, block + terms : 2 * block] = joins[..., :terms].swapaxes(1, 2)
        columns[1:, :terms, terms:block] = joins[..., terms:].swapaxes(1, 2)
        columns[-1, terms:, block + terms : 2 * block] = np.eye(block - terms)
        if self.smooth >= 0:
            columns[:-1, -1, 2 * block - 1] = -give / sizes[:, -1] ** 2
        k = np.arange(block)[:, None]
        band = columns[:, k, k + np.arange(2 * block + 1)].reshape(pieces * block, -1).T
        right = np.zeros((pieces, block, sides.shape[2]))
        right[:, :terms] = sides
        band = np.vstack([np.zeros((block, band.shape[1])), band])  # LAPACK pivots into these rows
        *_, found, singular = lapack.dgbsv(block, block, band, right.reshape(pieces * block, -1))
        found = found.reshape(right.shape) * (np.nan if singular else 1)
        return found[:, :terms], found[:-1, terms:] / sizes[..., None]

    @cached_property
    def _unknowns(self) -> Floats:
        return self._solve(self._normal.sides)[0]

    @cached_property
    def _coeffs(self) -> Floats:
        return self._unknowns.T * self._normal.scale.T

    @property
    def columns(self) -> list[Pieces]:
        """Each column's pieces, with no errors filled in."""
        low, high = self.points[:-1], self.points[1:]
        return [Pieces(low, high, coeffs.T, np.zeros(low.size)) for coeffs in self._coeffs]

    @cached_property
    def residuals(self) -> Floats:
        coeffs = self._coeffs.repeat(self.counts, axis=2)
        return np.asarray(self.samples.y - np.einsum("ckn,kn->cn", coeffs, self._normal.basis))

    @cached_property
    def squares(self) -> float:
        return float(np.sum(self.residuals**2 @ self.samples.weights))

    @cached_property
    def wildness(self) -> float:
        """0, unless pieces swing far beyond the samples' values in the gaps between them."""
        swings = np.abs(self._coeffs[:, 1:]).sum(axis=1).max(axis=0)
        allowed = (
            _MAX_SWING * self.samples.spread + 1e-9 * np.abs(self.samples.y[:, 0]).max() + 1e-300
        )
        return float((swings / allowed - 1).clip(0).sum())

    @cached_property
    def score(self) -> float:
        """The sum of squares, raised for pieces that are wild or chase a few samples' noise."""
        counts = _counts(self.all_x, self.points).clip(1)
        narrowness = np.log(_NARROW * counts.mean() / counts).clip(0).sum()
        factor = 1 + self.wildness + self.narrow_cost * narrowness / self.samples.size
        score = (self.squares + 1e-300) * factor
        return score if score < np.inf else np.inf

    def _breaks(self, unknowns: Floats) -> Floats:
        """The jumps (P-1, D-smooth, N) of the derivatives that need not be continuous."""
        return self._jumps[:, self.smooth + 1 :] @ np.hstack([unknowns[:-1], unknowns[1:]])

    def stepped(self, damping: float) -> "Spline":
        """After one step of Levenberg and Marquardt's method.

        To first order, moving a knot by d makes the highest continuous derivative jump by d times
        the next one's jump. So the step is a fit that allows such jumps at a price. The columns
        share their knots, so they take the weighted mean of their steps.
        """
        breaks, widths = self._breaks(self._unknowns)[:, 0], np.diff(self.points)
        price = damping * self.squares / widths.size + 1e-300
        multipliers = self._solve(self._normal.sides, np.sum(breaks**2, axis=1) / price)[1][:, -1]
        steps = (
            -np.sum(multipliers * breaks, axis=1) / price * np.minimum(widths[:-1], widths[1:]) / 2
        )
        points = self.points.copy()
        points[1:-1] += np.nan_to_num(steps).clip(-_REACH * widths[:-1], _REACH * widths[1:])
        while (starved := self.starved(points) & ~self.starved(self.points)).any():
            stays = np.append(starved, False) | np.append(False, starved)
            points[stays] = self.points[stays]
        return self.on(points)

    def worth(self) -> Floats:
        """By how much the sum of squares would grow without each knot, if the others stayed."""
        rows = self._jumps[:, self.smooth + 1 :].swapaxes(1, 2)
        knots, _, free = rows.shape
        terms, k = self.degree + 1, np.arange(knots)
        sides = np.zeros((knots + 1, terms, knots, free))
        sides[k, :, k], sides[k + 1, :, k] = rows[:, :terms], rows[:, terms:]
        responses = self._breaks(self._solve(sides.reshape(knots + 1, terms, -1))[0])
        variances = responses.reshape(knots, free, knots, free)[k, :, k]
        breaks = self._breaks(self._unknowns)
        return np.asarray(
            np.sum(breaks * (np.linalg.pinv(np.nan_to_num(variances)) @ breaks), (1, 2))
        )


def _counts(x: Floats, points: Floats) -> Indices:
    starts = np.searchsorted(x, points)
    starts[0], starts[-1] = 0, x.size
    return np.asarray(starts[1:] - starts[:-1])


def settled(spline: Spline, steps: int, precision: float) -> Spline:
    """Moves the knots downhill, until a step gains less than `precision` of the score."""
    damping = 0.05
    for _ in range(steps if spline.points.size > 2 and spline.smooth >= 0 else 0):
        trial = spline.stepped(damping)
        gain = 1 - trial.score / spline.score
        if gain > 0:
            spline, damping = trial, damping / 4
        else:
            damping = max(damping * 8, 0.02)
        if abs(gain) < precision:
            break
    return spline


def polished(spline: Spline) -> Spline:
    """Escapes the tiny local minima that noise makes, as a kink passes each sample."""
    rng, best = np.random.default_rng(0), settled(replace(spline, narrow_cost=0), 12, 1e-9)
    for reach in np.geomspace(0.05, 0.002, _JOLTS):
        widths, points = np.diff(best.points), best.points.copy()
        jolts = rng.uniform(-reach, reach, widths.size - 1) * np.minimum(widths[:-1], widths[1:])
        points[1:-1] += jolts
        if not best.starved(points).any():
            best = min(best, settled(best.on(points), 6, 1e-8), key=lambda each: each.score)
    return best


def _new_knots(spline: Spline, shares: Floats | float) -> tuple[Floats, Mask]:
    """A knot in each piece, after that share of its samples, and whether it leaves both enough."""
    points, x = spline.points, spline.all_x
    counts = _counts(x, points)
    after = (counts.cumsum() - counts * (1 - shares)).astype(np.intp).clip(1, x.size - 1)
    new = (x[after - 1] / 2 + x[after] / 2).clip(points[:-1], points[1:])
    starved = spline.starved(np.insert(points, np.arange(1, points.size), new))
    return new, ~starved.reshape(-1, 2).any(axis=1)


def grown(spline: Spline, pieces: int) -> Spline:
    """Halves the pieces that have the largest residuals, until there are `pieces`."""
    while (missing := pieces - spline.counts.size) > 0:
        new, allowed = _new_knots(spline, 0.5)
        if not allowed.any():
            break
        piece = np.arange(new.size).repeat(spline.counts)
        squares = np.bincount(
            piece, spline.samples.weights * np.sum(spline.residuals**2, axis=0), new.size
        )
        worst = np.argsort(-squares[allowed])[: min(missing, 1 + new.size // 8)]
        spline = spline.on(np.union1d(spline.points, new[allowed][worst]))
    return spline


def with_more_knots(spline: Spline, count: int, rng: np.random.Generator) -> Spline:
    """Tries a random new knot in each piece, and keeps the `count` that are worth most."""
    new, allowed = _new_knots(spline, rng.uniform(0.1, 0.9, spline.counts.size))
    points, new = spline.points, new[allowed]
    if not new.size:
        return spline
    doubled = spline.on(np.union1d(points, new))
    worth = doubled.worth()[np.searchsorted(doubled.points, new) - 1]
    worth *= rng.uniform(0.2, 1, worth.size)
    return spline.on(np.union1d(points, new[np.argsort(-worth)[:count]]))


def with_fewer_knots(spline: Spline, count: int, rng: np.random.Generator) -> Spline:
    """Drops `count` knots, one at a time. Each is one of those that are worth least."""
    for _ in range(count):
        worth = spline.worth() * rng.uniform(0.2, 1, spline.points.size - 2)
        spline = spline.on(np.delete(spline.points, 1 + worth.argmin()))
    return spline
