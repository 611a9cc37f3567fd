"""Choose the points: quick methods first, and slower ones only while optimality is in doubt."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pypace.fitting._problem import Problem
from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import Partition, balance
from pypace.fitting.partition.density import map_density
from pypace.fitting.partition.greedy import improve_greedily
from pypace.fitting.partition.lattice import lay_out
from pypace.fitting.partition.polish import polish

PieceErrors = Callable[[Floats], Floats]

_NEAR_OPTIMAL = 1.007
_NEGLIGIBLE_GAIN = 0.004
_WIDE_PIECES = 12  # up to here, f's features crowd into a corner of a piece
_FEW_PIECES = 64  # up to here, one piece's slack can matter
_MAX_LOCAL_PIECES = 24  # up to here, the best points lie near the balanced ones
_MAX_GREEDY_PIECES = 100  # beyond, `lay_out` does as well in a fifth of the time
_MAX_GREEDY_COEFFS = 600


def optimal_points(
    problem: Problem,
    pieces: int,
    roundoff: float,
    enough: float,
    coupled: PieceErrors | None = None,
) -> Floats:
    """At most `pieces` + 1 points with the least error, or any with an error of `enough`.

    `roundoff` is that of the table's dtype. `coupled` gives the errors where
    pieces depend on their neighbours.
    """
    ends = np.array([problem.target.low, problem.target.high])
    breaks = problem.survey.breaks
    anchors = np.union1d(ends, breaks) if breaks.size < pieces else ends
    low_degree = replace(problem, degree=min(problem.degree, 3))
    exact = low_degree.solve(anchors[:-1], anchors[1:]).errors <= 4 * problem.rounding
    if exact.all() or pieces == 1:
        return anchors

    density = map_density(problem, max(3 * pieces, 48), anchors)
    if pieces <= _WIDE_PIECES:
        problem = replace(problem, fineness=2)
    rounding = roundoff * problem.scale
    enough = max(enough, problem.noise / 4, rounding / 1024)

    def independent(points: Floats) -> Floats:
        return problem.solve(points[:-1], points[1:]).errors

    def in_doubt(partition: Partition) -> bool:
        errors = partition.errors
        if partition.error <= max(enough, 30 * problem.noise, rounding / 16):
            return False
        if pieces <= _FEW_PIECES:
            bound = errors[errors > 4 * problem.rounding].min(initial=np.inf)
        else:
            bound = np.mean(errors[errors > problem.noise] ** (1 / problem.order)) ** problem.order
        return bool(partition.error > min(bound, _strain(problem, partition)) * _NEAR_OPTIMAL)

    def score(partition: Partition) -> float:
        return float(problem.metric.total(partition.errors))

    errors_of = coupled or independent
    best = balance(errors_of, density, problem.order, pieces, anchors, exact, enough)
    if anchors.size > 2 and in_doubt(best):  # a mild kink may not deserve a point
        free = balance(errors_of, density, problem.order, pieces, ends, np.array([False]), enough)
        best = min(best, free, key=score)
    if coupled is None and problem.metric.squares:
        return _descend(problem, best)
    if coupled is None and in_doubt(best):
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
    """The least error of an exact piece, once it reaches a little way into a neighbour.

    The way is so short that the other pieces gain nothing to speak of. So if that error is already
    as large as theirs, an exact piece leaves no slack to share.
    """
    points, errors = partition.points, partition.errors
    exact = np.flatnonzero(errors <= 4 * problem.rounding)
    if not exact.size:
        return np.inf
    share = min(_NEGLIGIBLE_GAIN * errors.size / (problem.order * exact.size), 0.5)
    ways = share * np.pad(np.diff(points), 1)
    low, high, left, right = points[exact], points[exact + 1], ways[exact], ways[exact + 2]
    widened = problem.solve(np.append(low - left, low), np.append(high, high + right)).errors
    return float(widened[np.append(left, right) > 0].min(initial=np.inf))


def _descend(problem: Problem, start: Partition) -> Floats:
    """Minimise the total squared error, which equal shares do only for very many pieces."""
    from scipy.optimize import minimize

    points, unit = start.points, float(np.linalg.norm(start.errors))
    if start.error <= 100 * problem.noise:
        return np.unique(points)
    widths = np.diff(points)
    reach = 0.45 * np.minimum(widths[:-1], widths[1:])
    reach[np.isin(points[1:-1], problem.survey.breaks)] = 0

    def moved(shifts: Floats) -> Floats:
        return points + np.pad(shifts * reach, 1)

    def total_and_gradient(shifts: Floats) -> tuple[float, Floats]:
        trial = moved(shifts)
        pieces = problem.solve(trial[:-1], trial[1:])
        ends, y = pieces.end_values(), problem.target(trial[1:-1])
        slopes = ((ends[:-1, 1] - y) / unit) ** 2 - ((ends[1:, 0] - y) / unit) ** 2
        return float(np.sum((pieces.errors / unit) ** 2)), slopes * reach

    best = minimize(
        total_and_gradient,
        np.zeros(reach.size),
        jac=True,
        bounds=[(-1, 1)] * reach.size,
        options={"maxfun": 40, "ftol": 1e-5, "gtol": 0},
    )
    return np.unique(moved(best.x) if best.fun < 1 else points)


def uniform_points(problem: Problem, pieces: int) -> Floats:
    """Even points. Between tails, over the span at which the tails and the pieces err alike."""
    low, high = problem.target.low, problem.target.high
    left, right = problem.tails
    if left is None:
        return np.unique(np.linspace(low, high, pieces + 1))
    problem = replace(problem, metric=problem.metric.peak)
    inner = pieces - 1 - (right is not None)
    x = np.linspace(low, high, 12289)
    y = problem.target(x)
    left_errors = np.maximum.accumulate(np.abs(y - np.polyval(left, x)))
    right_errors = np.maximum.accumulate(np.abs(y - np.polyval(right or left, x))[::-1])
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
