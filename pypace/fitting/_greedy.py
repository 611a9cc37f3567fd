"""Cover the domain from the left with the longest pieces that meet an error level.

That takes the fewest pieces whatever the function's shape, but goes one piece at a time.
"""

import numpy as np

from pypace.fitting._balance import Partition
from pypace.fitting._density import Density
from pypace.fitting._problem import Problem
from pypace.fitting._types import Floats

_FIRST_LEVELS = 1 / np.array([2, 1.3, 1.1, 1.03, 1.006])  # of the error to beat
_MAX_ROUNDS = 4
_FIRST_WIDTHS = np.array([0.5, 0.8, 0.93, 1.0, 1.07, 1.25, 2.0])  # in typical pieces
_AROUND_ESTIMATE = np.array([-0.03, -0.012, -0.002, 0.008, 0.025])  # of the bracket
_MAX_NARROWINGS = 8
_PRECISION = 1e-3  # in typical pieces


def improve_greedily(
    problem: Problem, density: Density, start: Partition, pieces: int
) -> Partition:
    """Search for the least level that `pieces` pieces can meet, below that of `start`."""
    best, levels = start, start.error * _FIRST_LEVELS
    for _ in range(_MAX_ROUNDS):
        points = cover(problem, density, levels, density.masses[-1] / pieces, pieces)
        covered = points[-1] == problem.target.high
        if covered.any():
            found = np.unique(points[:, covered.argmax()])
            best = Partition(found, problem.solve(found[:-1], found[1:]).errors)
        floor = levels[~covered].max(initial=levels[0] / (64 if covered.all() else 1.1))
        if best.error <= floor * 1.007:
            break
        levels = np.geomspace(floor, best.error, levels.size + 2)[1:-1]
    return best


def cover(
    problem: Problem, density: Density, levels: Floats, piece_mass: float, max_pieces: int
) -> Floats:
    """A column of points for each level, which ends short of the domain's end if pieces run out."""
    points = [np.full(levels.size, problem.target.low)]
    while len(points) <= max_pieces and (going := points[-1] < problem.target.high).any():
        points.append(points[-1].copy())
        points[-1][going] = _reach(problem, density, points[-1][going], levels[going], piece_mass)
        if np.array_equal(points[-1], points[-2]):
            break
    return np.array(points)


def _reach(
    problem: Problem, density: Density, start: Floats, levels: Floats, piece_mass: float
) -> Floats:
    """How far a piece from each start can go within its level."""
    stops = np.append(problem.survey.breaks, problem.target.high)
    rows = np.arange(start.size)
    good, bad = start, np.full(start.size, problem.target.high)
    masses = density.mass_at(start)[:, None] + piece_mass * _FIRST_WIDTHS
    for _ in range(_MAX_NARROWINGS):
        # Stopping just short of a break or the end would cost a whole piece: always try them.
        stop = stops.take(np.searchsorted(stops, good, side="right"), mode="clip")
        trials = np.column_stack([good, density.position_of(masses), stop, bad])
        trials = np.sort(trials.clip(good[:, None], bad[:, None]), axis=1)
        errors = problem.solve(start.repeat(trials.shape[1]), trials.ravel()).errors
        excess = (errors.reshape(trials.shape) / levels[:, None]) ** (1 / problem.order) - 1
        excess[:, 0] = np.minimum(excess[:, 0], 0)
        last_good = trials.shape[1] - 1 - (excess[:, ::-1] <= 0).argmax(axis=1)
        first_bad = np.minimum(last_good + 1, trials.shape[1] - 1)
        good, bad = trials[rows, last_good], trials[rows, first_bad]
        good_mass = density.mass_at(good)
        gap = density.mass_at(bad) - good_mass
        unseen_stop = stops.take(np.searchsorted(stops, good, side="right"), mode="clip") < bad
        if gap.max() < _PRECISION * piece_mass and (good > start).all() and not unseen_stop.any():
            break
        below, above = excess[rows, last_good], excess[rows, first_bad]
        estimate = below / np.minimum(below - above, -1e-300)
        fractions = np.column_stack(
            [estimate[:, None] + _AROUND_ESTIMATE, np.tile([0.25, 0.5, 0.75], (start.size, 1))]
        )
        masses = good_mass[:, None] + gap[:, None] * fractions
    return good
