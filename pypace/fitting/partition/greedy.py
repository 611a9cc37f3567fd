"""Cover the domain from the left with the longest pieces that meet an error level.

That takes the fewest pieces whatever the function's shape, but goes one piece at a time.
"""

import numpy as np

from pypace.fitting._problem import Problem
from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import Partition
from pypace.fitting.partition.density import MANY_BREAKS, Density

_FIRST_LEVELS = 1 / np.array([2, 1.3, 1.12, 1.06, 1.035, 1.02, 1.012, 1.006])
"""The first levels to try, as shares of the error to beat."""
_MAX_ROUNDS = 4
_FIRST_WIDTHS = np.array([0.5, 0.8, 0.93, 1.0, 1.07, 1.25, 2.0])
"""The first widths to try, in typical pieces."""
_AROUND_ESTIMATE = np.array([-0.03, -0.012, -0.002, 0.008, 0.025])
"""Offsets to try around the estimate, as shares of the bracket."""
_FURTHER = np.geomspace(0.1, 20, 8)
"""Steps to try while there is no bracket, as multiples of the width so far."""
_MAX_NARROWINGS = 10
_PIECES_PER_BLOCK = 300
_PRECISION = 1e-3
"""How precisely a piece's end is found, in typical pieces."""


def improve_greedily(
    problem: Problem, density: Density, start: Partition, pieces: int
) -> Partition:
    """Search for the least level that `pieces` pieces can meet, below that of `start`."""
    best, levels = start, start.error * _FIRST_LEVELS
    for _ in range(_MAX_ROUNDS):
        ends = np.tile([problem.survey.low, problem.survey.high], (levels.size, 1))
        points = _cover(problem, density, ends, levels, density.masses[-1] / pieces, pieces)
        covered = points[-1] == problem.survey.high
        if covered.any():
            found = np.unique(points[:, covered.argmax()])
            best = Partition(found, problem.solve(found[:-1], found[1:]).errors)
        floor = levels[~covered].max(initial=levels[0] / (64 if covered.all() else 1.1))
        if best.error <= floor * 1.007:
            break
        levels = np.geomspace(
            floor, best.error, min(levels.size, 2 + int(np.log(best.error / floor) / 0.005)) + 2
        )[1:-1]
    return best


def fewest_points(problem: Problem, density: Density, level: float, limit: int) -> Floats | None:
    """The fewest points whose pieces meet the level, or None if that is more than `limit` pieces.

    Thousands of pieces are found in blocks side by side, which wastes half a piece in each.
    """
    piece_mass = level ** (1 / problem.order)
    blocks = max(1, int(density.masses[-1] / piece_mass / _PIECES_PER_BLOCK))
    edges = density.position_of(np.linspace(0, density.masses[-1], blocks + 1))
    breaks = problem.survey.breaks
    if breaks.size > MANY_BREAKS:  # A block that ends at a break wastes less, so it can be short.
        edges = density.position_of(np.linspace(0, density.masses[-1], 3 * blocks + 1))
        nearest = breaks[np.searchsorted(breaks, edges[1:-1]).clip(0, breaks.size - 1)]
        edges[1:-1] = np.where(
            np.abs(density.mass_at(nearest) - density.mass_at(edges[1:-1])) < 8 * piece_mass,
            nearest,
            edges[1:-1],
        )
        edges = np.unique(edges)
    ends = np.column_stack([edges[:-1], edges[1:]])
    steps = min(limit, 8 * _PIECES_PER_BLOCK)
    points = _cover(problem, density, ends, np.full(len(ends), level), piece_mass, steps)
    found = np.unique(points)
    return found if np.array_equal(points[-1], ends[:, 1]) and found.size <= limit + 1 else None


def _cover(
    problem: Problem, density: Density, ends: Floats, levels: Floats, piece_mass: float, pieces: int
) -> Floats:
    """A column of points for each row of `ends` and its level. It stops short if pieces run out."""
    points, last = [ends[:, 0]], ends[:, 1]
    while len(points) <= pieces and (going := points[-1] < last).any():
        points.append(points[-1].copy())
        points[-1][going] = _reach(
            problem, density, points[-1][going], last[going], levels[going], piece_mass
        )
        if np.array_equal(points[-1], points[-2]):
            break
    return np.array(points)


def _reach(
    problem: Problem,
    density: Density,
    start: Floats,
    end: Floats,
    levels: Floats,
    piece_mass: float,
) -> Floats:
    """How far towards its end a piece from each start can go within its level."""
    stops = np.append(problem.survey.breaks, problem.survey.high)
    rows = np.arange(start.size)
    good, bad, start_mass = start, end, density.mass_at(start)
    masses = start_mass[:, None] + piece_mass * _FIRST_WIDTHS
    for _ in range(_MAX_NARROWINGS):
        # Stopping just short of a break would cost a whole piece, so always try the next one.
        stop = stops.take(np.searchsorted(stops, good, side="right"), mode="clip")
        trials = density.position_of(masses)
        trials = np.column_stack(
            [
                good,
                trials,
                stop if stops.size > MANY_BREAKS else np.minimum(stop, trials.max(axis=1)),
            ]
        )
        trials = np.sort(trials.clip(good[:, None], bad[:, None]), axis=1)
        errors = problem.solve(start.repeat(trials.shape[1]), trials.ravel()).errors
        excess = (errors.reshape(trials.shape) / levels[:, None]) ** (1 / problem.order) - 1
        excess[:, 0] = np.minimum(excess[:, 0], 0)
        last_good = trials.shape[1] - 1 - (excess[:, ::-1] <= 0).argmax(axis=1)
        first_bad = np.minimum(last_good + 1, trials.shape[1] - 1)
        bracketed = first_bad > last_good
        good, bad = trials[rows, last_good], np.where(bracketed, trials[rows, first_bad], bad)
        good_mass = density.mass_at(good)
        gap = density.mass_at(bad) - good_mass
        unseen_stop = stops.take(np.searchsorted(stops, good, side="right"), mode="clip") < bad
        close = (gap < _PRECISION * piece_mass) & (good > start) & bracketed & ~unseen_stop
        if (close | (np.nextafter(good, np.inf) >= bad) & bracketed | (good == end)).all():
            break
        below, above = excess[rows, last_good], excess[rows, first_bad]
        estimate = below / np.minimum(below - above, -1e-300)
        fractions = np.column_stack(
            [estimate[:, None] + _AROUND_ESTIMATE, np.tile([1 / 3, 2 / 3, 1.001], (start.size, 1))]
        )
        masses = np.where(
            bracketed[:, None],
            good_mass[:, None] + gap[:, None] * fractions,
            good_mass[:, None] + np.maximum(good_mass - start_mass, piece_mass)[:, None] * _FURTHER,
        )
    return good
