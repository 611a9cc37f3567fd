"""The inputs that candidates are judged on, grouped into cells that each stay in one piece."""

import numpy as np

from pypace._spec.floats import Format
from pypace.fitting._problem import Problem
from pypace.fitting._types import Floats, Indices
from pypace.fitting.partition.density import subdivide

_CELLS = 2048
_SAMPLES_PER_CELL = 8  # where the inputs are too many to try
_BLOCK_VALUES = 1 << 13  # stay in cache


class Inputs:
    def __init__(self, problem: Problem, form: Format, bounds: Floats) -> None:
        self.form = form
        low, high = problem.target.low, problem.target.high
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
            x = np.unique(form.nearest(x).clip(form.up(low), form.down(high)))
        self.x, self.y = x, problem.target(x)
        self.weights = np.ones(x.size)
        if problem.metric.relative:
            self.weights = np.where(np.abs(self.y) < form.least_normal, 0, 1 / np.abs(self.y))
        # Each cell's first input, and then the count of inputs.
        self.starts = np.union1d(np.searchsorted(x, cell_ends, side="right"), [0, x.size])
        self.cells = self.starts.size - 1
        own_rounding = np.abs(form.nearest(self.y) - self.y) * self.weights
        self.floor = np.maximum.reduceat(own_rounding, self.starts[:-1])  # no table does better

    def cuts_at(self, bounds: Floats) -> Indices:
        """Each piece's first cell, and then the count of cells."""
        inner = np.searchsorted(self.starts, np.searchsorted(self.x, bounds, side="right"))
        return np.concatenate([[0], inner, [self.cells]])

    def bounds_at(self, cuts: Indices) -> Floats:
        return self.x[self.starts[cuts[1:-1]] - 1]

    def cell_errors(self, coeffs: Floats, first: int, stop: int) -> Floats:
        """Each of K polynomials' largest error in each of these cells: (K, stop - first)."""
        starts = self.starts[first : stop + 1]
        errors = self.errors(coeffs, slice(starts[0], starts[-1]))
        return np.maximum.reduceat(errors, starts[:-1] - starts[0], axis=1)

    def errors(self, coeffs: Floats, chosen: Indices | slice) -> Floats:
        """Each of K polynomials' error at the chosen inputs, with the unit's roundings."""
        x, y, weights = self.x[chosen], self.y[chosen], self.weights[chosen]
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
            np.fmin(np.abs(value - y) * weights, np.inf, out=value)
        return errors
