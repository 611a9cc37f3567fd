"""The best pieces between given points that have a problem's whole shape.

A spline over all the pieces can have any shape, but is slow. So it is used only where quicker
ways cannot do.
"""

from dataclasses import replace

import numpy as np

from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import FINAL, QUICK, SEARCH, Effort, Problem
from pypace.fitting._shape import Pin
from pypace.fitting._spline import MAX_PROGRAMME, fit_spline
from pypace.fitting._types import Floats

_LEAST_WEIGHTS = (1e-7, 1e-4)
"""The least weight on a spline's error, as a share of the largest: without tails, and with."""
_SLIGHT_OVERSHOOT = 0.02  # Storing the pieces removes an overshoot below this share of the error.
_MAX_FINE_PIECES = 64


def solve_shaped(problem: Problem, points: Floats, effort: Effort | None = None) -> Pieces:
    """The pieces of one column. Without an `effort` they are rough, and serve only to compare."""
    shape, rough = problem.shape, effort is None
    many = (points.size - 1) * (problem.degree + 1) > MAX_PROGRAMME
    if shape.smooth < 0:
        pieces = problem.solve(points[:-1], points[1:], effort or SEARCH)
        if not shape.direction:
            return _mend_each(problem, pieces, rough)
        if not (shape.pins or shape.violations(pieces).any()):
            return pieces
        if many and problem.degree and not problem.survey.breaks.size:
            # Joining the pieces is far quicker than holding each of so many jumps in check.
            problem = replace(problem, shape=replace(shape, smooth=0))
        return _spline(problem, points, rough)

    only_tails = points.size == 3 and None not in shape.tails
    if shape.smooth > 0 or problem.metric.squares or shape.pins or only_tails:
        return _spline(problem, points, rough)
    joined = _join_halfway(problem, points, effort or SEARCH)
    if (shape.direction or not rough) and shape.violations(joined).any():
        return _spline(problem, points, rough)
    if rough or many or joined.errors.max() <= 100 * problem.rounding:
        return joined
    return min(joined, _spline(problem, points, rough), key=lambda pieces: pieces.errors.max())


def shaped_errors(problem: Problem, points: Floats) -> Floats:
    """Roughly, each piece's error over all columns."""
    errors = [solve_shaped(column, points).errors for column in problem.split()]
    return problem.metric.total(np.array(errors), axis=0)


def _mend_each(problem: Problem, pieces: Pieces, rough: bool) -> Pieces:
    """Pins and bounds leave the pieces independent, so solve again only those that they touch."""
    shape, held = problem.shape, problem.shape.pins_held(pieces)
    touched = np.any(held, axis=1)
    if (violations := shape.violations(pieces)).any():
        touched |= violations > _SLIGHT_OVERSHOOT * problem.peak_errors(pieces).max()
    for i in np.flatnonzero(touched):
        tails = shape.tails[0] if i == 0 else None, shape.tails[1] if i == len(held) - 1 else None
        pins = tuple(shape.pins[k] for k in np.flatnonzero(held[i]))
        alone = replace(problem, shape=replace(shape, tails=tails, pins=pins, seam=None))
        found = _spline(alone, np.array([pieces.low[i], pieces.high[i]]), rough)
        pieces.coeffs[i], pieces.errors[i] = found.coeffs[0], found.errors[0]
    return pieces


def _join_halfway(problem: Problem, points: Floats, effort: Effort) -> Pieces:
    """Minimax pieces that meet halfway between the ends of independent ones.

    That is nearly the best where the errors are even.
    """
    ends = problem.solve(points[:-1], points[1:]).end_values()
    values = np.concatenate([ends[:1, 0], ends[:-1, 1] / 2 + ends[1:, 0] / 2, ends[-1:, 1]])
    (left, right), seam, survey = problem.shape.tails, problem.shape.seam, problem.survey
    if left is not None:
        values[1] = ends[0, 1]
    if right is not None:
        values[-2] = ends[-1, 0]
    if seam is not None:
        values[[0, -1]] = values[[0, -1]].mean() if seam.gain == 1 else survey.truth(survey.ends)
    return problem.solve(
        points[:-1], points[1:], effort, np.column_stack([values[:-1], values[1:]])
    )


def _spline(problem: Problem, points: Floats, rough: bool) -> Pieces:
    shape, metric = problem.shape, problem.metric
    if shape.smooth >= 0 and shape.seam and shape.seam.gain != 1:
        # A reduced range meets its scaled copies at f's own values.
        ends = zip(problem.survey.ends, problem.function(problem.survey.ends), strict=True)
        shape = replace(shape, pins=(*shape.pins, *(Pin(x, y, x, y) for x, y in ends)))
    if problem.weight:  # A piece with no weight at all would make the constraints singular.
        least = _LEAST_WEIGHTS[shape.tails[1] is not None] ** (1 + metric.squares)
        problem = replace(problem, weight=problem.weight.floored(least))
    effort = SEARCH if points.size > _MAX_FINE_PIECES + 1 else replace(FINAL, landmarks=64)
    nodes = problem.nodes(
        points[:-1], points[1:], QUICK if rough or points.size > MAX_PROGRAMME else effort
    )
    x, y, weights = nodes.x.ravel(), nodes.y.ravel(), nodes.factors.ravel() ** (1 + metric.squares)
    metric = replace(metric, relative=False)  # The nodes' factors already make the error relative.
    return fit_spline(points, x, y, weights, problem.degree, shape, metric, rough, firm=True)
