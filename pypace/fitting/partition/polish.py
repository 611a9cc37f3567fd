"""Finish a partition that balancing could not: one with many inflections, or with kinks.

Each point gets a window of candidates, and every pair of neighbouring candidates is tried. Then the
least level is found at which the longest pieces, taken from the left, cover the domain. The windows
follow the points and shrink.
"""

import numpy as np

from pypace.fitting._problem import QUICK, SEARCH, Problem
from pypace.fitting._types import Floats, Mask
from pypace.fitting.partition.balance import BALANCED, Partition
from pypace.fitting.partition.density import Density

_OFFSETS = np.arange(-2.0, 3.0)
_COARSE_SPACING = 0.03  # Above this spacing, rough errors will do.
_LAST_SPACING = 0.001
_MAX_ROUNDS = 14


def polish(
    problem: Problem, density: Density, start: Partition, enough: float, spacing: float
) -> Partition:
    """`spacing` is that of the first candidates, in average pieces."""
    best, points, last_level = start, start.points, np.inf
    for _ in range(_MAX_ROUNDS):
        if spacing < _LAST_SPACING or best.error <= max(enough, best.errors.min() * BALANCED):
            break
        windows, at_break = _open_windows(problem, density, points, spacing)
        low, high = np.broadcast_arrays(windows[:-1, :, None], windows[1:, None, :])
        effort = QUICK if spacing > _COARSE_SPACING else SEARCH
        errors = problem.solve(low.ravel(), np.maximum(low, high).ravel(), effort).errors
        level, places = _least_level(errors.reshape(low.shape) ** (1 / problem.order), at_break)
        ranks = np.arange(windows.size).reshape(windows.shape)
        points = np.interp(ranks[:, 0] + places, ranks.ravel(), windows.ravel())
        points = np.maximum.accumulate(points)
        trial = Partition(points, problem.solve(points[:-1], points[1:]).errors)
        if trial.error < best.error:
            best = trial
        if level > last_level * (1 - spacing / 30):
            spacing /= 3
        last_level = level
    return best


def _open_windows(
    problem: Problem, density: Density, points: Floats, spacing: float
) -> tuple[Floats, Mask]:
    step = spacing * density.masses[-1] / (points.size - 1)
    windows = density.position_of(density.mass_at(points)[:, None] + step * _OFFSETS)
    windows[:, _OFFSETS.size // 2] = points
    breaks = problem.survey.breaks
    first = np.searchsorted(breaks, windows[:, 0])
    for row in np.flatnonzero(first < np.searchsorted(breaks, windows[:, -1], side="right")):
        nearest = breaks[np.abs(breaks - points[row]).argmin()]
        windows[row, np.abs(windows[row] - nearest).argmin()] = nearest
    windows[0], windows[-1] = points[0], points[-1]
    windows.sort(axis=1)
    return windows, np.isin(windows, breaks)


def _least_level(masses: Floats, at_break: Mask) -> tuple[float, list[float]]:
    """Bisect on the level; `masses[i, j, k]` is piece i's from candidate j to candidate k."""
    table, breaks = masses.tolist(), at_break.tolist()
    middle = _OFFSETS.size // 2
    low, high = 0.0, float(masses[:, middle, middle].max())
    places = [float(middle)] * len(breaks)
    for _ in range(14):
        level = (low + high) / 2
        found = _cover(table, breaks, level)
        if found is None:
            low = level
        else:
            high, places = level, found
    return high, places


def _cover(
    masses: list[list[list[float]]], at_break: list[list[bool]], level: float
) -> list[float] | None:
    """Each point's place in its window, interpolating between candidates but not across breaks."""
    last = _OFFSETS.size - 1
    places = [0.0]
    for piece, rows in enumerate(masses):
        start = min(int(places[-1]), last - 1)
        part = places[-1] - start
        if at_break[piece][start + 1]:
            part = int(part)
        left, right = rows[start], rows[start + 1]
        end, above = last, 0.0
        while (mass := left[end] + part * (right[end] - left[end])) > level:
            if end == 0:
                return None
            end, above = end - 1, mass
        whole = end == last or at_break[piece + 1][end]
        places.append(end if whole else end + (level - mass) / (above - mass))
    return places
