"""Points for the least largest residual, found from the least-squares ones.

A norm of high power is nearly the largest residual, and each step of Newton's method on it is a
least-squares fit.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import balance
from pypace.fitting.partition.density import Density
from pypace.fitting.samples._knots import Spline

_POWERS = (3, 5, 8, 12, 20, 32, 50, 80, 128)
_STEPS_PER_POWER = 6
_BALANCING_POWERS = (3, 4, 6, 9, 13, 19, 28, 40)


@dataclass(frozen=True)
class _Trial:
    """Residuals on the way to minimax. The spline's weights are the squares of their factors."""

    spline: Spline
    residuals: Floats
    wildness: float = 0.0

    @cached_property
    def sizes(self) -> Floats:
        return np.asarray(
            np.abs(self.residuals).max(axis=0) * np.sqrt(self.spline.samples.weights) + 1e-300
        )

    @cached_property
    def peaks(self) -> Floats:
        """The largest size in each piece."""
        peaks, counts = np.zeros(self.spline.counts.size), self.spline.counts
        peaks[counts > 0] = np.maximum.reduceat(self.sizes, (counts.cumsum() - counts)[counts > 0])
        return peaks

    def norm(self, power: float = np.inf) -> float:
        """Raised where pieces are wild, as a spline's score is."""
        norm = self.peaks.max() * np.linalg.norm(self.sizes / self.peaks.max(), power)
        return float(np.nan_to_num(norm * (1 + self.wildness), nan=np.inf))

    def newton(self, power: float, shares: Floats) -> tuple[Spline, Floats]:
        """The least-squares problem of a step, and the part of the residuals that it leaves out."""
        samples, kept = self.spline.samples, self.residuals * (power - 2) / (power - 1)
        weights = samples.weights * (shares ** (power - 2) + 1e-5)
        target = replace(samples, y=samples.y - kept, weights=weights)
        return replace(self.spline, samples=target), kept


def minimax_points(start: Spline) -> Floats:
    """`start` has the samples that decide the fit. Their weights are the squares of the factors."""
    balanced = _balanced(replace(start, smooth=-1))
    if start.smooth < 0:
        return balanced
    starts = [start] if start.starved(balanced).any() else [start, start.on(balanced)]
    return min(map(_descended, starts), key=_Trial.norm).spline.points


def _descended(start: Spline) -> _Trial:
    """Moves the knots and the coefficients together, under norms of rising power."""
    best = trial = _Trial(start, start.residuals, start.wildness)
    damping = 0.1
    for power in _POWERS:
        for _ in range(_STEPS_PER_POWER):
            problem, kept = trial.newton(power, trial.sizes / trial.peaks.max())
            problem = problem.stepped(damping)
            moved = _Trial(start.on(problem.points), kept + problem.residuals, problem.wildness)
            gain = 1 - moved.norm(power) / trial.norm(power)
            trial, damping = (moved, damping / 3) if gain > 0 else (trial, min(damping * 10, 1e6))
            best = min(best, trial, key=_Trial.norm)
            if 0 < gain < 1e-3:
                break
    return best


def _balanced(start: Spline) -> Floats:
    """Points at which independent pieces have equal errors."""

    def piece_errors(points: Floats) -> Floats:
        trial = _Trial(spline := start.on(points), spline.residuals)
        least = trial.peaks
        for power in _BALANCING_POWERS:
            problem, kept = trial.newton(power, trial.sizes / trial.peaks.repeat(spline.counts))
            trial = _Trial(spline, kept + problem.residuals)
            least = np.fmin(least, trial.peaks)
        return least + 1e-300

    points, pieces = start.points, start.points.size - 1
    density, ends = Density(points, np.arange(pieces + 1.0)), points[[0, -1]]
    found = balance(piece_errors, density, start.degree + 1, pieces, ends, np.zeros(1, bool), 0)
    is_worse = start.on(found.points).wildness > start.wildness
    return points if is_worse or start.starved(found.points).any() else found.points
