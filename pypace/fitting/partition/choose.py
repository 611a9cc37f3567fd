"""Choose the points: quick methods first, and slower ones only while optimality is in doubt."""

from dataclasses import replace

import numpy as np

from pypace.fitting._problem import Problem
from pypace.fitting._shaping import shaped_errors
from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import Partition, balance
from pypace.fitting.partition.density import map_density
from pypace.fitting.partition.greedy import improve_greedily
from pypace.fitting.partition.knots import keep_apart, move_knots
from pypace.fitting.partition.lattice import lay_out
from pypace.fitting.partition.polish import polish
from pypace.fitting.partition.squares import least_squares_points

_NEAR_OPTIMAL = 1.007
_NEGLIGIBLE_GAIN = 0.004
_WIDE_PIECES = 12  # Up to this many pieces are wide enough to need twice the nodes.
_FEW_PIECES = 64  # Up to this many, even one piece with too small an error is a real waste.
_MAX_LOCAL_PIECES = 24  # Up to this many, the best points lie near the balanced ones.
_MAX_GREEDY_PIECES = 100  # With more, `lay_out` does as well in a fifth of the time.
_MAX_GREEDY_COEFFS = 600


def optimal_points(problem: Problem, pieces: int, roundoff: float, enough: float) -> Floats:
    """At most `pieces` + 1 points with the least error, or any with an error of `enough`.

    `roundoff` is that of the table's dtype.
    """
    shape, candidates = problem.shape, []
    left, right = shape.tails
    if pieces == 2 and shape.smooth == 0 and left and right and left.slope != right.slope:
        crossing = (left.intercept - right.intercept) / (right.slope - left.slope)
        return np.array([problem.survey.low, crossing, problem.survey.high])
    # In other fits, independent pieces are a poor start.
    if shape.smooth != 0 or problem.metric.squares:
        points = _best_points(problem, pieces, roundoff, enough, coupled=False)
        if problem.weight is not None and shape.tails[1] is not None:
            # Where the weight is zero any partition is as good, and the tails are the safest.
            points = np.union1d(points[[0, -1]], points[1:-1].clip(*problem.weight.support()))
        turns = shape.direction and any(
            column.shape.violations(column.solve(points[:-1], points[1:])).any()
            for column in problem.split()
        )
        if shape.smooth < 0 and not (turns or shape.pins):
            return points
        candidates.append(points)
    candidates.append(_best_points(problem, pieces, roundoff, enough, coupled=True))
    if shape.smooth >= 0:
        candidates = [move_knots(problem, points, enough) for points in candidates]
    return min(
        candidates, key=lambda points: float(problem.metric.total(shaped_errors(problem, points)))
    )


def _best_points(
    problem: Problem, pieces: int, roundoff: float, enough: float, coupled: bool
) -> Floats:
    """Without `coupled`, each piece is judged alone, whatever the shape asks of it."""
    survey = problem.survey
    ends, breaks = survey.ends, survey.breaks
    smooth = problem.shape.smooth if coupled else -1
    anchors = np.union1d(ends, breaks) if breaks.size < pieces and smooth <= 0 else ends
    # A stretch on which f is a polynomial needs one piece, unless joining it to another spoils it.
    low_degree = replace(problem, degree=min(problem.degree, max(3, smooth + 1)), exact=True)
    exact = low_degree.solve(anchors[:-1], anchors[1:]).errors <= 4 * problem.rounding
    if smooth >= 0 and exact.any():
        exact &= shaped_errors(low_degree, anchors) <= 64 * problem.rounding
    if exact.all() or pieces == 1:
        return anchors

    density = map_density(problem, max(3 * pieces, 48), anchors)
    if pieces <= _WIDE_PIECES:
        problem = replace(problem, fineness=2)
    rounding = roundoff * problem.scale
    enough = max(enough, problem.noise / 4, rounding / 1024)

    def errors_of(points: Floats) -> Floats:
        if coupled:
            return shaped_errors(problem, keep_apart(problem, points))
        return problem.solve(points[:-1], points[1:]).errors

    def in_doubt(partition: Partition) -> bool:
        """Whether the errors are too unequal to prove that no partition is much better."""
        errors = partition.errors
        if partition.error <= max(enough, 30 * problem.noise, rounding / 16):
            return False
        if pieces <= _FEW_PIECES:
            bound = errors[errors > 16 * problem.rounding].min(initial=np.inf)
        else:
            bound = np.mean(errors[errors > problem.noise] ** (1 / problem.order)) ** problem.order
        return bool(partition.error > min(bound, _strain(problem, partition)) * _NEAR_OPTIMAL)

    def score(partition: Partition) -> float:
        return float(problem.metric.total(partition.errors))

    best = balance(errors_of, density, problem.order, pieces, anchors, exact, enough)
    if anchors.size > 2 and in_doubt(best):  # A mild kink may not deserve a point.
        free = balance(errors_of, density, problem.order, pieces, ends, np.array([False]), enough)
        best = min(best, free, key=score)
    if not coupled and problem.metric.squares:
        return np.unique(least_squares_points(problem, density, best))
    if not coupled and in_doubt(best):
        if breaks.size or pieces <= _MAX_LOCAL_PIECES:
            best = polish(problem, density, best, enough, spacing=0.2)
        else:
            fresh = polish(
                problem, density, lay_out(problem, density, pieces), enough, spacing=0.05
            )
            best = min(best, fresh, key=score)
        affordable = pieces * (problem.degree + 1) <= _MAX_GREEDY_COEFFS
        if affordable and (breaks.size or pieces <= _MAX_GREEDY_PIECES) and in_doubt(best):
            best = improve_greedily(problem, density, best, pieces)
    return np.unique(best.points)


def _strain(problem: Problem, partition: Partition) -> float:
    """The least error that an exact piece gets if it reaches a little way into a neighbour.

    That way is so short that the other pieces gain nothing to speak of. So if that error is already
    as large as theirs, an exact piece leaves no slack to share.
    """
    points, errors = partition.points, partition.errors
    exact = np.flatnonzero(errors <= 16 * problem.rounding)
    if not exact.size:
        return np.inf
    share = min(_NEGLIGIBLE_GAIN * errors.size / (problem.order * exact.size), 0.5)
    ways = share * np.pad(np.diff(points), 1)
    low, high, left, right = points[exact], points[exact + 1], ways[exact], ways[exact + 2]
    widened = problem.solve(np.append(low - left, low), np.append(high, high + right)).errors
    return float(widened[np.append(left, right) > 0].min(initial=np.inf))


def uniform_points(problem: Problem, pieces: int) -> Floats:
    """Even points. Between tails, over the span at which the tails and the pieces err alike."""
    low, high = problem.survey.low, problem.survey.high
    left, right = problem.shape.tails
    if left is None:
        return np.unique(np.linspace(low, high, pieces + 1))
    if problem.metric.squares:  # This metric's weight multiplies the squared error.
        problem = replace(problem.unweighted, weight=problem.weight and problem.weight.root())
    inner = pieces - 1 - (right is not None)
    x = np.linspace(low, high, 12289)
    y = problem.function(x)
    factors = problem.factors(x, y)
    left_errors = np.maximum.accumulate(np.abs(y - left.at(x)) * factors)
    right_errors = np.maximum.accumulate(np.abs((y - (right or left).at(x)) * factors)[::-1])
    best, failed, met = None, problem.noise, 2.0
    for _ in range(16 if inner else 0):
        level = np.sqrt(failed * met)
        start = x[max(1, int(np.searchsorted(left_errors, level)) - 1)]
        stop = high if right is None else x[-max(2, int(np.searchsorted(right_errors, level)))]
        if start < stop:
            points = np.union1d(np.linspace(start, stop, inner + 1), [low, high])
            trial = Partition(points, problem.solve(points[:-1], points[1:]).errors)
            best = trial if best is None or trial.error < best.error else best
            if trial.error > level:
                failed = level
                continue
        met = level
    return optimal_points(problem, 2, 0.0, 0.0) if best is None else best.points
