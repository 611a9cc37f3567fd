"""The best polynomials on given intervals, for one function, degree, metric and shape."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.polynomial import chebyshev, legendre

from pypace.fitting._metrics import ABSOLUTE, Metric
from pypace.fitting._pieces import Pieces, to_unit_interval
from pypace.fitting._remez import chebyshev_basis, combine, least_squares, minimax
from pypace.fitting._shape import Shape, Tail
from pypace.fitting._types import EPSILON, Floats, Function
from pypace.fitting.survey.explore import Survey
from pypace.fitting.survey.weight import Weight

_BATCH_VALUES = 1 << 18  # A batch with this many values of the basis stays in cache.
_LANDMARKS_PER_BATCH = 2048
_NEAR_A_ZERO = 1e-3
"""The distance from a zero, in piece widths, within which a relative error is mostly rounding."""


@dataclass(frozen=True)
class Effort:
    """How carefully the polynomials are solved for."""

    nodes_per_term: int
    landmarks: int
    """The most landmarks in each interval, unless there are few intervals."""
    exchanges: int
    """The most exchanges that Remez's algorithm makes."""
    slack: float
    """How far above the least error Remez's algorithm may stop."""


QUICK = Effort(nodes_per_term=6, landmarks=12, exchanges=4, slack=0.1)
SEARCH = Effort(nodes_per_term=16, landmarks=24, exchanges=8, slack=1e-3)
FINAL = Effort(nodes_per_term=48, landmarks=2048, exchanges=16, slack=1e-5)


@dataclass(frozen=True)
class Nodes:
    """The sorted points (N, G) at which the errors on N intervals are judged."""

    x: Floats
    y: Floats
    factors: Floats
    """What each error is multiplied by."""


@dataclass(frozen=True)
class Problem:
    survey: Survey
    degree: int
    metric: Metric
    shape: Shape
    weight: Weight | None = None
    columns: tuple[tuple[Survey, Shape], ...] = ()
    """The columns of f, if it has several. `survey` then sums them up."""
    open_end: bool = False
    """Whether the domain's last x is left out."""
    exact: bool = False
    """Whether f itself is used, and not its copy."""
    fineness: int = 1
    """A factor on the number of nodes."""

    @property
    def function(self) -> Function:
        return self.survey.truth if self.exact else self.survey.function

    def split(self) -> list["Problem"]:
        """The problem of each column."""
        return [
            replace(self, survey=survey, shape=replace(shape, smooth=self.shape.smooth), columns=())
            for survey, shape in self.columns
        ] or [self]

    @property
    def order(self) -> float:
        return self.metric.order(self.degree)

    @cached_property
    def scale(self) -> float:
        """The error of a table that misses f by f's own size."""
        if self.metric.relative:
            return 1.0
        if self.weight is None:
            return float(
                self.survey.largest
                * np.sqrt(np.ptp(self.survey.ends) if self.metric.squares else 1)
            )
        x = self.survey.landmarks
        factors = np.sqrt(self.masses(x)) if self.metric.squares else self.weight(x[1:])
        sizes = np.abs(self.function(x[1:])) / (self.survey.largest or 1) + (
            1 if self.columns else 1e-3
        )
        return float(self.survey.largest * self.metric.total(sizes * factors))

    @property
    def rounding(self) -> float:
        """The error below which float64's rounding is all that is left."""
        return EPSILON * self.scale

    @property
    def noise(self) -> float:
        """The error below which only rounding is left, be it ours or f's own."""
        largest = 1.0 if self.metric.relative else self.survey.largest or 1.0
        return max(EPSILON, self.survey.noise / largest) * self.scale

    @property
    def unweighted(self) -> "Problem":
        """The same problem in the terms of `max_error`."""
        return replace(self, metric=self.metric.peak, weight=None)

    def masses(self, edges: Floats) -> Floats:
        """The weight's integral between each two neighbours along the last axis."""
        return np.diff(edges) if self.weight is None else self.weight.masses(edges)

    def factors(self, x: Floats, y: Floats) -> Floats:
        """What a minimax fit multiplies the errors at x by, where f is y."""
        return self.metric.factors(y) * (1 if self.weight is None else self.weight(x))

    def solve(
        self, low: Floats, high: Floats, effort: Effort = SEARCH, ends: Floats | None = None
    ) -> Pieces:
        """The best polynomial on each [low, high) alone. Of the shape, only the tails count.

        A minimax polynomial can be made to pass through the values `ends` (N, 2). Of several
        columns, the result has the first one's polynomials and the joint errors of all.
        """
        if self.columns:
            each = [column.solve(low, high, effort) for column in self.split()]
            return replace(each[0], errors=self.metric.total(np.array([p.errors for p in each]), 0))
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
        """Each piece's error in the terms of `max_error`."""
        if not self.metric.squares and self.weight is None:
            return pieces.errors
        nodes = self.unweighted.nodes(pieces.low, pieces.high, SEARCH)
        return np.asarray(np.abs((pieces.at(nodes.x) - nodes.y) * nodes.factors).max(axis=1))

    def nodes(self, low: Floats, high: Floats, effort: Effort) -> Nodes:
        """A fixed pattern of nodes in each interval, and landmarks so that no feature is missed."""
        survey, start, width = self.survey, low[:, None], (high - low)[:, None]
        # A point belongs to the piece on its right, which matters at a jump.
        open_ended = (high < survey.high) | self.open_end
        last = np.where(open_ended & (low < high), np.nextafter(high, low), high)[:, None]
        if self.metric.squares:
            edges = self._add_landmarks(start + width * np.linspace(0, 1, 4), effort)
            fractions, shares = _gauss_rule(self.degree + 4)
            begins, steps = edges[:, :-1, None], np.diff(edges)[..., None]
            x = np.minimum((begins + steps * fractions).reshape(low.size, -1), last)
            # Each node stands for the stretch that is as long as its share in Gauss's rule.
            masses = (
                steps * np.diff(shares)
                if self.weight is None
                else self.masses(begins + steps * shares)
            )
            return Nodes(x, self.function(x), np.sqrt(masses).reshape(x.shape))

        gaps = effort.nodes_per_term * max(self.degree + 1, 3) * self.fineness
        x = np.minimum(start + width * _chebyshev_pattern(gaps), last)
        x[:, -1:] = last
        x = self._add_landmarks(x, effort)
        if self.weight is not None:
            x = np.sort(np.hstack([x, self.weight.peaks_between(x)]), axis=1)
        y = self.function(x)
        factors = self.factors(x, y)
        for pin in (pin for pin in self.shape.pins if pin.zeros):
            nearness = np.fmin(np.abs(x - pin.x) / (_NEAR_A_ZERO * width), 1) ** (pin.zeros + 1)
            factors *= np.where((start <= pin.x) & (pin.x <= high[:, None]), nearness, 1)
        return Nodes(x, y, factors)

    def _solve_batch(
        self, low: Floats, high: Floats, effort: Effort, ends: Floats | None
    ) -> tuple[Floats, Floats]:
        nodes = self.nodes(low, high, effort)
        t = to_unit_interval(nodes.x, low[:, None], high[:, None])
        basis = chebyshev_basis(t, self.degree + 1)
        # Subtracting a first guess keeps the last bits.
        coeffs = np.zeros((low.size, self.degree + 1))
        if ends is None:
            coeffs[:, 0] = nodes.y[:, t.shape[1] // 2]
            y, inner = nodes.y - coeffs[:, :1], slice(None)
        else:  # T_k - T_(k-2) is zero at both ends.
            coeffs[:, :2] = ends @ [[0.5, -0.5], [0.5, 0.5]]
            y, basis, inner = (
                nodes.y - combine(coeffs, basis),
                basis[:, 2:] - basis[:, :-2],
                slice(1, -1),
            )
        if self.metric is not ABSOLUTE or self.weight is not None:
            basis *= nodes.factors[:, None]
            y *= nodes.factors
        size = np.abs(y).max(axis=1, keepdims=True)
        size[size == 0] = 1
        y /= size
        if self.metric.squares:
            found, errors = least_squares(basis, y)
        else:
            found, errors = minimax(
                t[:, inner], basis[..., inner], y[:, inner], effort.slack, effort.exchanges
            )
        coeffs[:, coeffs.shape[1] - found.shape[1] :] += found * size
        if ends is not None:
            coeffs[:, :-2] -= found * size
            errors = np.maximum(errors, np.abs(y[:, [0, -1]]).max(axis=1))
        errors = errors * size[:, 0]

        at_ends = (low == self.survey.low, high == self.survey.high)
        for rows, tail in zip(at_ends, self.shape.tails, strict=True):
            if tail is not None and rows.any():
                shifts, errors[rows] = self._fit_tail(
                    tail, nodes.x[rows], nodes.y[rows], nodes.factors[rows]
                )
                coeffs[rows] = 0
                coeffs[rows, 0] = tail.at((low[rows] + high[rows]) / 2) + shifts
                coeffs[rows, 1:2] = (tail.slope * (high[rows] - low[rows]) / 2)[:, None]
        return coeffs, errors

    def _fit_tail(self, tail: Tail, x: Floats, y: Floats, factors: Floats) -> tuple[Floats, Floats]:
        """For each row of nodes, the best change to the tail's intercept, and its error."""
        missed, shifts = y - tail.at(x), np.zeros(len(x))
        if tail.movable and self.metric.squares:
            shifts = least_squares(factors[:, None], missed * factors)[0][:, 0]
        elif tail.movable:  # Bisect for the shift at which the largest errors of each sign agree.
            low, high = missed.min(axis=1), missed.max(axis=1)
            for _ in range(24):
                shifts = (low + high) / 2
                errors = (missed - shifts[:, None]) * factors
                too_low = errors.max(axis=1) > -errors.min(axis=1)
                low, high = np.where(too_low, shifts, low), np.where(too_low, high, shifts)
        return shifts, self.metric.total((missed - shifts[:, None]) * factors)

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


@cache
def _chebyshev_pattern(gaps: int) -> Floats:
    return np.asarray(chebyshev.chebpts2(gaps + 1) / 2 + 0.5)


@cache
def _gauss_rule(size: int) -> tuple[Floats, Floats]:
    """Gauss's nodes on [0, 1], and the running sums of their weights from 0 to 1."""
    nodes, weights = legendre.leggauss(size)
    return nodes / 2 + 0.5, np.append(0, weights.cumsum() / 2)
