"""Representable polynomials that do well on an interval of cells."""

from dataclasses import replace

import numpy as np

from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import Problem
from pypace.fitting._rounding import round_coeffs
from pypace.fitting._shape import Shape
from pypace.fitting._types import Floats, Indices
from pypace.fitting.hardware.inputs import Inputs

_MAX_DEGREE = 7
_SCREENS = ((16, 128), (128, 16))
"""For each screening, the number of inputs tried and the number of candidates kept."""


def propose(
    problem: Problem,
    inputs: Inputs,
    intervals: Indices,
    levels: Floats,
    count: int,
    rng: np.random.Generator,
) -> list[Floats]:
    """For each interval (first, stop), the best few of `count` that might beat its level."""
    begins, lasts = inputs.starts[intervals[:, 0]], inputs.starts[intervals[:, 1]] - 1
    low = inputs.x[begins]
    high = np.minimum(np.nextafter(inputs.x[lasts], np.inf), problem.survey.high)
    # Far from zero, a lower degree often wins, because its terms cancel less.
    ideals = [
        replace(problem, degree=degree, shape=Shape()).solve(low, high)
        for degree in range(min(problem.degree, _MAX_DEGREE) + 1)
    ]
    ideal_errors = np.column_stack([ideal.errors for ideal in ideals])
    ideal_coeffs = [ideal.coeffs for ideal in ideals]
    proposals = []
    for row, (first, stop) in enumerate(intervals):
        floor = float(problem.metric.total(inputs.floor[first:stop]))
        hopeful = ideal_errors[row] <= max(1.5 * levels[row], ideal_errors[row].min())
        enough = np.flatnonzero(ideal_errors[row] < floor / 100)
        hopeful[enough[1:]] = False  # A higher degree has nothing left to gain.
        size = 1 / (problem.metric.total(inputs.weights[begins[row] : lasts[row] + 1]) or 1)
        jittered = np.zeros((count, ideal_errors.shape[1]))
        degrees = np.flatnonzero(hopeful)
        for degree, block in zip(degrees, np.array_split(jittered, degrees.size), strict=True):
            spread = min(levels[row], 4 * max(floor, ideal_errors[row, degree])) * size
            scales = spread * np.linspace(0, 0.7, len(block))[:, None] ** 2
            noise = scales * rng.normal(size=(len(block), degree + 1))
            block[:, : degree + 1] = ideal_coeffs[degree][row] + noise
        zeros = np.zeros(count)
        pieces = Pieces(zeros + low[row], zeros + high[row], jittered, zeros)
        best = _screen(
            inputs, _distinct(round_coeffs(pieces, zeros, inputs.form)), begins[row], lasts[row]
        )
        proposals.append(np.pad(best, ((0, 0), (problem.degree + 1 - best.shape[1], 0))))
    return proposals


def _distinct(coeffs: Floats) -> Floats:
    rows = coeffs.view(f"V{coeffs.strides[0]}").ravel()
    return coeffs[np.sort(np.unique(rows, return_index=True)[1])]


def _screen(inputs: Inputs, candidates: Floats, begin: int, last: int) -> Floats:
    """Weed candidates out on a handful of the inputs, and then on some more."""
    for tried, kept in _SCREENS:
        worst = inputs.metric.total(inputs.errors(candidates, *inputs.sample(begin, last, tried)))
        candidates = candidates[np.argsort(worst, kind="stable")[:kept]]
    return candidates
