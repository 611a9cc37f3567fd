"""Lay the pieces out afresh from a chart of errors over every start and width.

A piece that straddles an inflection reaches further than one beside it, so with many inflections
the best partition may be whole pieces away from a balanced one, beyond any local search.
"""

import numpy as np

from pypace.fitting._problem import QUICK, Problem
from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import Partition
from pypace.fitting.partition.density import Density

_STARTS_PER_PIECE = (8, 24)  # The budget decides within this range.
_START_BUDGET = 3072
_WIDTHS = np.array([0, 0.6, 0.72, 0.82, 0.91, 1, 1.1, 1.2, 1.32, 1.45, 1.6, 1.9, 2.5])
"""The widths to try from each start, in average pieces."""
_LEVELS = 48  # This many are tried side by side, in each of two rounds.


def lay_out(problem: Problem, density: Density, pieces: int) -> Partition:
    """The longest pieces from the left, at the least level that the chart says is enough."""
    unit = density.masses[-1] / pieces
    starts = np.linspace(
        0, pieces, pieces * np.clip(_START_BUDGET // pieces, *_STARTS_PER_PIECE) + 1
    )
    edges = density.position_of(unit * (starts[:, None] + _WIDTHS))
    errors = problem.solve(edges[:, 0].repeat(_WIDTHS.size - 1), edges[:, 1:].ravel(), QUICK).errors
    chart = np.pad(errors.reshape(starts.size, -1) ** (1 / problem.order), ((0, 0), (1, 0)))
    # Rough errors are upper bounds, so a wider piece's error also bounds a narrower one's.
    chart = np.minimum.accumulate(chart[:, ::-1], axis=1)[:, ::-1]

    high = 1.001 * chart[:, _WIDTHS > 1][:, 0].max()
    low = high / 4
    for _ in range(2):
        levels = np.linspace(low, high, _LEVELS)
        walks = _walk(chart, levels, pieces)
        least = int((walks[-1] >= pieces).argmax())
        low, high = levels[max(least - 1, 0)], levels[least]
    points = density.position_of(unit * walks[:, least])
    points[-1] = problem.survey.high
    return Partition(points, problem.solve(points[:-1], points[1:]).errors)


def _walk(chart: Floats, levels: Floats, pieces: int) -> Floats:
    """Points (P+1, levels), in pieces from the left end."""
    walks, columns = np.zeros((pieces + 1, levels.size)), np.arange(levels.size)
    last, slopes = len(chart) - 1, np.diff(chart, axis=0, append=chart[-1:])
    for step in range(pieces):
        part, index = np.modf(walks[step] * (last / pieces))
        at = index.astype(np.intp)
        rows = chart[at] + part[:, None] * slopes[at]
        beyond = (rows <= levels[:, None]).sum(axis=1).clip(1, _WIDTHS.size - 1)
        below, above = rows[columns, beyond - 1], rows[columns, beyond]
        share = np.minimum((levels - below) / np.maximum(above - below, 1e-300), 1)
        widths = _WIDTHS[beyond - 1] + share * (_WIDTHS[beyond] - _WIDTHS[beyond - 1])
        walks[step + 1] = np.minimum(walks[step] + widths, pieces)
    return walks
