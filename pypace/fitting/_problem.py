"""What a piece costs, and its best polynomial, under one degree and one measure of error."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, legendre

from pypace.fitting._metrics import Metric
from pypace.fitting._remez import chebyshev_basis, combine, least_squares, minimax
from pypace.fitting._survey import Survey
from pypace.fitting._target import Target
from pypace.fitting._types import EPSILON, Floats, Line

_BATCH_VALUES = 1 << 18  # of the basis at a time, so that it stays in cache
_LANDMARKS_PER_BATCH = 2048


@dataclass(frozen=True)
class Effort:
    nodes_per_term: int
    landmarks: int  # at most in each interval, unless there are few intervals
    exchanges: int  # of Remez, at most
    slack: float  # how far above the least error Remez may stop


QUICK = Effort(nodes_per_term=6, landmarks=12, exchanges=4, slack=0.1)
SEARCH = Effort(nodes_per_term=16, landmarks=24, exchanges=8, slack=1e-3)
FINAL = Effort(nodes_per_term=48, landmarks=2048, exchanges=16, slack=1e-5)


@dataclass(frozen=True)
class Pieces:
    """Polynomials in the Chebyshev basis of each interval, lowest order first."""

    low: Floats
    high: Floats
    coeffs: Floats
    errors: Floats

    def at(self, x: Floats) -> Floats:
        """Each polynomial at its row of x (N, G)."""
        t = _to_unit_interval(x, self.low, self.high)
        return combine(self.coeffs, chebyshev_basis(t, self.coeffs.shape[1]))

    def end_values(self) -> Floats:
        return self.at(np.column_stack([self.low, self.high]))


@dataclass(frozen=True)
class Samples:
    """Sorted nodes (N, G) of N intervals."""

    x: Floats
    t: Floats  # x on the scale [-1, 1]
    y: Floats
    weights: Floats  # of the error at each node


@dataclass(frozen=True)
class Problem:
    target: Target
    survey: Survey
    degree: int
    metric: Metric
    tails: tuple[Line | None, Line | None] = (None, None)  # fixed polynomials of the end pieces
    fineness: int = 1  # multiplies the nodes

    @property
    def order(self) -> float:
        return self.metric.order(self.degree)

    @property
    def scale(self) -> float:
        """The error of a table that misses f by f's own size."""
        if self.metric.relative:
            return 1.0
        width = self.target.high - self.target.low
        return float(self.survey.largest * (np.sqrt(width) if self.metric.squares else 1.0))

    @property
    def rounding(self) -> float:
        """Errors below this are float64's rounding."""
        return EPSILON * self.scale

    @property
    def noise(self) -> float:
        """Errors below this are rounding, ours or f's own."""
        largest = 1.0 if self.metric.relative else self.survey.largest or 1.0
        return max(EPSILON, self.survey.noise / largest) * self.scale

    def solve(
        self, low: Floats, high: Floats, effort: Effort = SEARCH, ends: Floats | None = None
    ) -> Pieces:
        """The best polynomial on each [low, high), through the values `ends` (N, 2) if given."""
        terms = self.degree + 1
        coeffs, errors = np.empty((low.size, terms)), np.empty(low.size)
        step = max(16, _BATCH_VALUES // (effort.nodes_per_term * terms * terms))
        for start in range(0, low.size, step):
            rows = slice(start, start + step)
            coeffs[rows], errors[rows] = self._solve_batch(
                low[rows], high[rows], effort, None if ends is None else ends[rows]
            )
        return Pieces(low, high, coeffs, errors)

    def peak_errors(self, pieces: Pieces) -> Floats:
        """Each piece's largest error, which for least squares is not the one it was chosen by."""
        if not self.metric.squares:
            return pieces.errors
        samples = replace(self, metric=self.metric.peak).sample(pieces.low, pieces.high, SEARCH)
        return np.asarray(np.abs(pieces.at(samples.x) - samples.y).max(axis=1))

    def _solve_batch(
        self, low: Floats, high: Floats, effort: Effort, ends: Floats | None
    ) -> tuple[Floats, Floats]:
        samples = self.sample(low, high, effort)
        t, weights = samples.t, samples.weights
        coeffs = np.zeros((low.size, self.degree + 1))
        basis = chebyshev_basis(t, self.degree + 1)
        if ends is None:
            coeffs[:, 0] = samples.y[:, t.shape[1] // 2]  # taken out first, to keep the last bits
            y, free = samples.y - coeffs[:, :1], basis
        else:
            coeffs[:, :2] = ends @ [[0.5, -0.5], [0.5, 0.5]]
            y, free = samples.y - combine(coeffs, basis), bubbles(basis)
        y *= weights
        free *= weights[:, None]
        size = np.abs(y).max(axis=1, keepdims=True)
        size[size == 0] = 1
        if self.metric.squares:
            found, errors = least_squares(free, y / size)
        elif ends is None:
            found, errors = minimax(t, free, y / size, effort.slack, effort.exchanges)
        else:
            found, errors = minimax(
                t[:, 1:-1], free[..., 1:-1], y[:, 1:-1] / size, effort.slack, effort.exchanges
            )
            errors = np.maximum(errors, np.abs(y[:, [0, -1]] / size).max(axis=1))
        found, errors = found * size, errors * size[:, 0]
        coeffs[:, coeffs.shape[1] - found.shape[1] :] += found
        if ends is not None:
            coeffs[:, :-2] -= found

        at_ends = (low == self.target.low, high == self.target.high)
        for rows, tail in zip(at_ends, self.tails, strict=True):
            if tail is not None:
                slope, intercept = tail
                missed = (samples.y[rows] - slope * samples.x[rows] - intercept) * weights[rows]
                errors[rows] = self.metric.total(missed)
                coeffs[rows] = 0
                coeffs[rows, 0] = slope * (low[rows] + high[rows]) / 2 + intercept
                coeffs[rows, 1:2] = (slope * (high[rows] - low[rows]) / 2)[:, None]
        return coeffs, errors

    def sample(self, low: Floats, high: Floats, effort: Effort) -> Samples:
        """Nodes in each interval: a fixed pattern, and landmarks so that no feature is missed."""
        start, width = low[:, None], (high - low)[:, None]
        # A point belongs to the piece on its right, which matters at a jump.
        open_ended = (high < self.target.high) | np.isin(high, self.survey.breaks[-1:])
        last = np.where(open_ended & (low < high), np.nextafter(high, low), high)[:, None]
        if self.metric.squares:
            edges = self._add_landmarks(start + width * np.linspace(0, 1, 4), effort)
            nodes, node_weights = _gauss_rule(self.degree + 4)
            steps = np.diff(edges, axis=1)[..., None]
            x = np.minimum((edges[:, :-1, None] + steps * nodes).reshape(low.size, -1), last)
            weights = np.sqrt(steps * node_weights).reshape(x.shape)
            y = self.target(x)
        else:
            pattern = _chebyshev_pattern(
                effort.nodes_per_term * max(self.degree + 1, 3) * self.fineness
            )
            x = np.minimum(start + width * pattern, last)
            x[:, -1:] = last
            x = self._add_landmarks(x, effort)
            y = self.target(x)
            weights = self.metric.factors(y)
        return Samples(x, _to_unit_interval(x, low, high), y, weights)

    def _add_landmarks(self, x: Floats, effort: Effort) -> Floats:
        landmarks = self.survey.landmarks
        first = np.searchsorted(landmarks, x[:, :1], side="right")
        inside = np.searchsorted(landmarks, x[:, -1:], side="left") - first
        columns = min(int(inside.max()), max(effort.landmarks, _LANDMARKS_PER_BATCH // len(x)))
        if columns <= 0:
            return x
        column = np.arange(columns)
        chosen = first + (2 * column + 1) * np.maximum(inside, columns) // (2 * columns)
        filler = x[:, :1] + (x[:, -1:] - x[:, :1]) * ((column + 0.618) / columns)
        extra = np.where(column < inside, landmarks.take(chosen, mode="clip"), filler)
        return np.sort(np.concatenate([x, extra], axis=1), axis=1)


def _to_unit_interval(x: Floats, low: Floats, high: Floats) -> Floats:
    return (x - low[:, None]) / np.where(high > low, high - low, 1)[:, None] * 2 - 1


def bubbles(basis: Floats) -> Floats:
    """T_k - T_(k-2): a basis of the polynomials that vanish at both ends."""
    return basis[:, 2:] - basis[:, :-2]


@cache
def _chebyshev_pattern(gaps: int) -> Floats:
    return np.asarray(chebyshev.chebpts2(gaps + 1) / 2 + 0.5)


@cache
def _gauss_rule(size: int) -> tuple[Floats, Floats]:
    nodes, weights = legendre.leggauss(size)
    return nodes / 2 + 0.5, weights / 2
