"""The best pieces for samples: where their points go, and their polynomials."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from pypace.fitting._metrics import LEAST_SQUARES, Metric
from pypace.fitting._pieces import Pieces, to_unit_interval
from pypace.fitting._shape import Shape
from pypace.fitting._spline import fit_spline
from pypace.fitting._types import EPSILON, Floats, Indices
from pypace.fitting.samples._cuts import best_cuts, moved_cuts
from pypace.fitting.samples._knots import (
    Spline,
    grown,
    polished,
    settled,
    with_fewer_knots,
    with_more_knots,
)
from pypace.fitting.samples._minimax import minimax_points
from pypace.fitting.samples._samples import Samples

_STAND_INS = 1024  # Many coefficients raise this number.
_STAND_INS_PER_COEFF = 16
_EXCHANGES = 24
_MAX_EXCHANGING_PIECES = 200  # With more, no single knot matters enough.
_MAX_POLISHED = 20_000  # With more samples, no single one matters enough.
_PASSES = 5  # This limits the passes over all the samples.


@dataclass(frozen=True)
class Search:
    """Fits of one degree, shape and metric to the same samples."""

    samples: Samples
    degree: int
    shape: Shape
    metric: Metric

    @cached_property
    def _factors(self) -> Floats:
        """What each residual is multiplied by in a minimax fit."""
        factors = self.samples.weights * self.metric.factors(self.samples.y).max(axis=0)
        return np.asarray(factors / factors.max())

    @cached_property
    def distinct(self) -> Samples:
        """The samples of the least-squares problem that the search starts with."""
        if self.metric.squares:
            return self.samples.merged()
        return replace(self.samples, weights=self._factors**2 + 1e-300).merged()

    @property
    def most_pieces(self) -> int:
        """How many pieces the samples can decide. That many pass through all their means."""
        smooth = self.shape.smooth
        return max((self.distinct.size - smooth - 1) // max(self.degree - smooth, 1), 1)

    def best_points(self, ends: Floats, pieces: int, thorough: bool, tame: bool) -> Floats:
        """At most `pieces` + 1 points between `ends`. With `tame`, fewer rather than wild ones."""
        pieces = min(pieces, self.most_pieces)
        while pieces > 1 and (spline := self._first_spline(ends, pieces)).wildness and tame:
            pieces = pieces * 4 // 5
        if pieces == 1:
            return ends
        thorough &= self.shape.smooth >= 0 and pieces <= _MAX_EXCHANGING_PIECES
        if thorough:
            spline = self._exchanged(spline, pieces)
        for _ in range(_PASSES):  # Each pass has its finest stand-ins around the latest points.
            spline = self._spline(spline.points)
            moved = self._moved(spline, 40, 1e-7)
            gain, spline = 1 - moved.score / spline.score, moved
            if spline.samples is self.distinct or gain < 1e-3:
                break
        if not self.metric.squares:
            return self._levelled(spline)
        if thorough and self.shape.smooth == 0 and self.distinct.size <= _MAX_POLISHED:
            spline = polished(replace(spline, samples=self.distinct))
        return spline.points

    def pieces_on(self, points: Floats) -> Pieces:
        """The best pieces between these points, for samples of one column."""
        pieces = self._fitted(points, self._spline(points).samples, LEAST_SQUARES)
        chosen: Indices = np.zeros(0, np.intp)
        for _ in range(0 if self.metric.squares else 2 * _PASSES):
            errors = self._errors([pieces])
            if chosen.size and np.abs(errors).max() <= 1.001 * np.abs(errors[:, chosen]).max():
                break
            chosen = np.union1d(chosen, self.samples.extremes(self._count(points), points, errors))
            pieces = self._fitted(points, self.samples[chosen], self.metric)
        return pieces

    def _fitted(self, points: Floats, samples: Samples, metric: Metric) -> Pieces:
        """A rough least-squares fit is as good as a full one, and cannot raise `Conflict`."""
        x, y, weights = samples.x, samples.y[0], samples.weights
        return fit_spline(points, x, y, weights, self.degree, self.shape, metric, metric.squares)

    def _errors(self, columns: list[Pieces]) -> Floats:
        return (self.samples.y - values_at(columns, self.samples.x)) * self._factors

    def _count(self, points: Floats) -> int:
        return max(_STAND_INS, _STAND_INS_PER_COEFF * (points.size - 1) * (self.degree + 1))

    def _spline(self, points: Floats) -> Spline:
        stand_ins = self.distinct.condensed(self._count(points), points, self.degree)
        return Spline(stand_ins, points, self.degree, self.shape.smooth, self.distinct.x)

    def _first_spline(self, ends: Floats, pieces: int) -> Spline:
        """The best of three starts: equal numbers of samples, independent pieces, and halving."""
        x, margin = self.distinct.x, (self.shape.smooth + 1) / 2
        cuts = np.linspace(margin, x.size - margin, pieces + 1).astype(np.intp)
        even = self._spline(_points_at(x, cuts, ends))
        cuts = best_cuts(even.samples, pieces, self.degree)
        starts = [even, even.on(_points_at(even.samples.x, cuts, ends))]
        if self.shape.smooth >= 0:
            starts.append(grown(even.on(ends), pieces))
            starts = [settled(start, 12, 1e-4) for start in starts]
        return min(starts, key=lambda start: start.score)

    def _exchanged(self, best: Spline, pieces: int) -> Spline:
        """Escapes local minima by taking knots from where they do least to where they do most."""
        rng = np.random.default_rng(0)
        noise = (16 * EPSILON) ** 2 * np.sum(best.samples.y**2 @ best.samples.weights)
        for turn in range(_EXCHANGES):
            if best.squares <= noise:
                break
            count = 1 + turn % 3
            trial = with_more_knots(best, count, rng)
            trial = settled(trial, 4 if turn % 2 else 0, 1e-3)
            trial = with_fewer_knots(trial, trial.points.size - 1 - pieces, rng)
            trial = settled(trial, 12, 1e-4)
            best = min(best, trial, key=lambda spline: spline.score)
        return best

    def _moved(self, spline: Spline, steps: int, precision: float) -> Spline:
        if self.shape.smooth >= 0:
            return settled(spline, steps, precision)
        x, ends = spline.samples.x, spline.points[[0, -1]]
        cuts = np.unique([0, *np.searchsorted(x, spline.points[1:-1]), x.size])
        cuts = moved_cuts(spline.samples, cuts, self.degree, steps // 4 or 1)
        return min(spline, spline.on(_points_at(x, cuts, ends)), key=lambda each: each.score)

    def _levelled(self, spline: Spline) -> Floats:
        """The points for a minimax fit, from those of least squares."""
        points, samples = spline.points, self.samples
        chosen = samples.extremes(self._count(points), points, self._errors(spline.columns))
        weights = self._factors[chosen] ** 2 + 1e-300
        return minimax_points(replace(spline, samples=replace(samples[chosen], weights=weights)))


def _points_at(x: Floats, cuts: Indices, ends: Floats) -> Floats:
    """Points between the samples at which pieces start, and those before them."""
    before, after = x[cuts[1:-1] - 1], x[cuts[1:-1]]
    middle = before / 2 + after / 2
    return np.unique(np.hstack([ends, np.where(middle > before, middle, after)]))


def values_at(columns: list[Pieces], x: Floats) -> Floats:
    """The values (C, N) of piecewise polynomials that share their points."""
    low, high = columns[0].low, columns[0].high
    piece = np.searchsorted(low[1:], x, side="right")
    t = to_unit_interval(x, low[piece], high[piece])
    return np.array([chebyshev.chebval(t, each.coeffs[piece].T, tensor=False) for each in columns])
