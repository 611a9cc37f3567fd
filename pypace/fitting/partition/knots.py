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
from pypace.fitting._types import Floats

_MAX_STEPS = 30
_PIECE_STEPS = 30 * 128  # with many pieces, the first few steps gain nearly everything
_REACH = 0.4  # of the narrower neighbour
_LEAST_SHARE = 1 / 32


def move_knots(problem: Problem, points: Floats, enough: float) -> Floats:
    """Points with no larger an error, for a problem whose shape is continuous or smoother."""
    order = problem.shape.smooth
    looser = replace(problem, shape=replace(problem.shape, smooth=order - 1))
    spline, share = problem.solve_shaped(points, rough=True), 0.5
    for _ in range(min(_MAX_STEPS, _PIECE_STEPS // points.size) if points.size > 2 else 0):
        error = problem.metric.total(spline.errors)
        if error <= max(enough, 100 * problem.noise):
            break
        widths = np.diff(points)
        room = np.minimum(widths[:-1], widths[1:])
        wanted = -_jumps(looser.solve_shaped(points, rough=True), order, room)
        next_jumps = _jumps(spline, order + 1, room)
        while share >= _LEAST_SHARE:
            # A point at which nothing jumps would go far for no gain, so such moves are damped.
            shifts = (
                share
                * wanted
                * next_jumps
                / (next_jumps**2 + (share * wanted / (2 * _REACH)) ** 2 + 1e-300)
            )
            moved = points + np.pad(shifts * room, 1)
            trial = problem.solve_shaped(moved, rough=True)
            if problem.metric.total(trial.errors) < error:
                points, spline, share = moved, trial, min(2 * share, 1)
                break
            share /= 3
        if problem.metric.total(spline.errors) > 0.999 * error:
            break
    return points


def _jumps(pieces: Pieces, order: int, unit: Floats) -> Floats:
    """The jumps of this derivative at the inner points, with x measured in each one's `unit`."""
    starts, ends = chebyshev.chebval([-1, 1], chebyshev.chebder(pieces.coeffs.T, order)).T
    halves = (pieces.high - pieces.low) / 2
    return np.asarray(
        starts[1:] * (unit / halves[1:]) ** order - ends[:-1] * (unit / halves[:-1]) ** order
    )
