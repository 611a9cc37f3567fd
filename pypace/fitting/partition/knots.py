"""Move the points of a spline downhill, by the method of Gauss and Newton.

Moving a point by d is, to first order, the same as letting the highest continuous derivative jump
there by -d times the jump of the next one. So a spline that is one order less smooth shows where
each point should go.
"""

from dataclasses import replace

import numpy as np
from numpy.polynomial import chebyshev

from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import Problem
from pypace.fitting._shaping import solve_shaped
from pypace.fitting._types import Floats

_MAX_STEPS = 30
_PIECE_STEPS = 30 * 128  # With many pieces, the first few steps gain nearly everything.
_REACH = 0.4
"""How far a knot may move in one step, as a share of the narrower piece beside it."""
_FINEST_BEND = 2.0**-22
"""The least gap between knots near a break, as a share of the domain."""
_LEAST_SHARE = 1 / 32


def move_knots(problem: Problem, points: Floats, enough: float) -> Floats:
    """Points with no larger an error, for a problem whose shape is continuous or smoother."""
    order, points = problem.shape.smooth, np.unique(keep_apart(problem, points))
    looser = replace(problem, shape=replace(problem.shape, smooth=order - 1))

    def solve(problem: Problem, points: Floats) -> tuple[list[Pieces], float]:
        columns = [solve_shaped(column, points) for column in problem.split()]
        return columns, float(problem.metric.total(np.concatenate([c.errors for c in columns])))

    (splines, error), share = solve(problem, points), 0.5
    for _ in range(min(_MAX_STEPS, _PIECE_STEPS // points.size) if points.size > 2 else 0):
        if error <= max(enough, 100 * problem.noise):
            break
        widths, before = np.diff(points), error
        room = np.minimum(widths[:-1], widths[1:])
        wanted = -np.array([_jumps(pieces, order, room) for pieces in solve(looser, points)[0]])
        next_jumps = np.array([_jumps(pieces, order + 1, room) for pieces in splines])
        unit = np.abs(next_jumps).max(axis=0) + 1e-300
        wanted, next_jumps = (wanted / unit).clip(-1e100, 1e100), next_jumps / unit
        while share >= _LEAST_SHARE:
            # A point at which nothing jumps would go far for no gain, so such moves are damped.
            damping = (share * wanted / (2 * _REACH)) ** 2 + 1e-300
            shifts = (
                share
                * np.sum(wanted * next_jumps, axis=0)
                / np.sum(next_jumps**2 + damping, axis=0)
            )
            moved = points + np.pad(shifts * room, 1)
            if (trial := solve(problem, moved))[1] < error:
                points, (splines, error), share = moved, trial, min(2 * share, 1)
                break
            share /= 3
        if error > 0.999 * before:
            break
    return np.unique(keep_apart(problem, points))


def keep_apart(problem: Problem, points: Floats) -> Floats:
    """The points, kept apart near a break, around which a spline's would close up without end."""
    breaks, step = problem.survey.breaks, _FINEST_BEND * np.ptp(problem.survey.ends)
    if problem.shape.seam:  # The function may jump from one period to the next.
        breaks = np.union1d(breaks, problem.survey.ends)
    if problem.shape.smooth < 0 or not breaks.size:
        return points
    nearest = breaks[np.searchsorted(breaks[:-1] / 2 + breaks[1:] / 2, points)]
    steps = (points - nearest) / step
    spaced = np.where(
        np.abs(steps) < 8, nearest + step * np.sign(steps) * np.ceil(np.abs(steps)), points
    )
    return np.hstack([points[0], np.sort(spaced[1:-1]).clip(*problem.survey.ends), points[-1]])


def _jumps(pieces: Pieces, order: int, unit: Floats) -> Floats:
    """The jumps of this derivative at the inner points, with x measured in each one's `unit`."""
    starts, ends = chebyshev.chebval([-1, 1], chebyshev.chebder(pieces.coeffs.T, order)).T
    halves = (pieces.high - pieces.low) / 2
    return np.asarray(
        starts[1:] * (unit / halves[1:]) ** order - ends[:-1] * (unit / halves[:-1]) ** order
    )
