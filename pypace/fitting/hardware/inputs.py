"""The inputs that candidates are judged on, grouped into cells that each stay in one piece."""

from itertools import pairwise

import numpy as np

from pypace._spec.floats import Format
from pypace.fitting._problem import Problem
from pypace.fitting._types import Floats, Indices
from pypace.fitting.partition.density import subdivide

_CELLS = 2048
_SAMPLES_PER_CELL = 8  # Cells are sampled where the inputs are too many to try.
_BLOCK_VALUES = 1 << 13  # A block of this many values stays in cache.


class Inputs:
    """Every input of a 16-bit format, or a sample of a wider one, with f's values there."""

    def __init__(self, problem: Problem, form: Format, bounds: Floats) -> None:
        self.form, self.metric, self.bounds = form, problem.metric, problem.shape.bounds
        low, high = problem.survey.low, problem.survey.high
        points = np.concatenate([[low], bounds.clip(low, high), [high]])
        counts = np.full(bounds.size + 1, max(4, _CELLS // (bounds.size + 1)))
        cell_ends = np.union1d(
            form.down(subdivide(points, counts)), form.before(problem.survey.breaks)
        )
        x = form.every_float(low, high)
        self.exhaustive = x is not None
        if x is None:
            samples = subdivide(points, counts * _SAMPLES_PER_CELL)
            x = np.hstack([samples, cell_ends, form.after(cell_ends), problem.survey.landmarks])
            if problem.weight is not None:
                x = np.append(x, problem.weight.peaks_between(samples))
            x = np.unique(form.nearest(x).clip(form.up(low), form.down(high)))
        self._spiky = problem.weight is not None
        self.x, self.y = x, problem.survey.truth(x)
        if self.metric.squares:  # Each input stands for all the numbers that round to it.
            self.weights = np.sqrt(
                problem.masses(np.concatenate([[low], x[:-1] / 2 + x[1:] / 2, [high]]))
            )
        else:
            self.weights = problem.factors(x, self.y)
            self.weights[(np.abs(self.y) < form.least_normal) & self.metric.relative] = 0
        # Each cell's first input, and then the count of inputs.
        self.starts = np.union1d(np.searchsorted(x, cell_ends, side="right"), [0, x.size])
        self.cells = self.starts.size - 1
        own_rounding = np.abs(form.nearest(self.y) - self.y) * self.weights
        # No table does better than rounding f itself.
        self.floor = self.metric.totals(own_rounding, self.starts[:-1])

    def cuts_at(self, bounds: Floats) -> Indices:
        """Each piece's first cell, and then the count of cells."""
        inner = np.searchsorted(self.starts, np.searchsorted(self.x, bounds, side="right"))
        return np.concatenate([[0], inner, [self.cells]])

    def bounds_at(self, cuts: Indices) -> Floats:
        return self.x[self.starts[cuts[1:-1]] - 1]

    def cell_errors(self, coeffs: Floats, first: int, stop: int) -> Floats:
        """Each of K polynomials' error in each of these cells: (K, stop - first)."""
        starts = self.starts[first : stop + 1]
        chosen = slice(starts[0], starts[-1])
        errors = self.errors(coeffs, chosen, self.weights[chosen])
        return self.metric.totals(errors, starts[:-1] - starts[0])

    def sample(self, begin: int, last: int, count: int) -> tuple[Indices, Floats]:
        """About `count` inputs that stand for those from `begin` to `last`, and their weights."""
        low, high = self.x[[begin, last]]
        at = low + (high - low) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2
        chosen = np.searchsorted(self.x, at).clip(begin, last)
        if not self.metric.squares:
            starts = np.unique(chosen)  # Each stretch's heaviest input must be tried too.
            heavy = (
                [first + self.weights[first:stop].argmax() for first, stop in pairwise(starts)]
                if self._spiky
                else []
            )
            chosen = np.union1d(starts, np.array(heavy, np.intp))
            return chosen, self.weights[chosen]
        weights = self.weights[begin : last + 1]
        masses = np.cumsum(weights * weights)
        heavy = np.searchsorted(masses, masses[-1] * (np.arange(count) + 0.5) / count)
        chosen = np.union1d(chosen, begin + heavy)
        starts = np.searchsorted(self.x, self.x[chosen[:-1]] / 2 + self.x[chosen[1:]] / 2, "right")
        return chosen, self.metric.totals(weights, np.append(0, starts - begin))

    def errors(self, coeffs: Floats, chosen: Indices | slice, weights: Floats) -> Floats:
        """Each of K polynomials' error at the chosen inputs, with the unit's roundings."""
        x, y = self.x[chosen], self.y[chosen]
        errors = np.empty((len(coeffs), x.size))
        step = max(1, _BLOCK_VALUES // x.size)
        for start in range(0, len(coeffs), step):
            block, value = coeffs[start : start + step], errors[start : start + step]
            value[:] = block[:, :1]
            for column in block.T[1:]:
                value *= x
                value += column[:, None]
                self.form.round_in_place(value)
                value[np.abs(value) > self.form.largest] = np.nan
            if np.isfinite(self.bounds).any():
                # Inputs that are not tried may round the other way.
                margin = 0 if self.exhaustive else 4 * self.form.roundoff * np.abs(block[:, -1:])
                value[(value < self.bounds[0] + margin) | (value > self.bounds[1] - margin)] = (
                    np.nan
                )
            np.fmin(np.abs(value - y) * weights, np.inf, out=value)
        return errors
