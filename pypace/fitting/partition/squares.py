"""The points with the least total of squared errors, which equal shares only come near."""

import numpy as np
import scipy

from pypace.fitting._problem import QUICK, Problem
from pypace.fitting._types import Floats
from pypace.fitting.partition.balance import Partition
from pypace.fitting.partition.density import Density
from pypace.fitting.partition.dynamic import cell_factors, cheapest_cuts, run_costs

_MAX_PROGRAMMED_PIECES = 128  # With more, no single piece matters enough.
_MAX_PROGRAMMED_DEGREE = 10  # Higher powers of x are too ill-conditioned.
_CELLS_PER_PIECE = (12, 32)  # The budget decides within this range.
_CELL_BUDGET = 512
"""The cells for a fit with a weight, which has more local minima. Other fits get a third."""
_LONGEST = 2.2
"""The longest piece, as a multiple of the average."""


def least_squares_points(problem: Problem, density: Density, balanced: Partition) -> Floats:
    """Find the best partition on a grid, and then move its points downhill."""
    pieces, starts = balanced.errors.size, [balanced]
    if balanced.error <= 100 * problem.noise:
        return balanced.points
    if pieces <= _MAX_PROGRAMMED_PIECES and problem.degree <= _MAX_PROGRAMMED_DEGREE:
        points = _on_grid(problem, density, pieces)
        starts.append(Partition(points, problem.solve(points[:-1], points[1:]).errors))
    return _descend(problem, min(starts, key=lambda start: np.linalg.norm(start.errors)))


def _on_grid(problem: Problem, density: Density, pieces: int) -> Floats:
    survey, cells = (
        problem.survey,
        pieces
        * int(
            np.clip(_CELL_BUDGET // (pieces if problem.weight else 3 * pieces), *_CELLS_PER_PIECE)
        ),
    )
    inner = density.position_of(np.linspace(0, density.masses[-1], cells + 1)[1:-1])
    edges = np.unique(
        np.concatenate([survey.ends, inner, survey.breaks[: cells * (survey.breaks.size <= cells)]])
    )
    longest = min(int(_LONGEST * (edges.size - 1) / pieces), edges.size - 1)
    costs = sum(_costs(column, edges, longest, survey.largest) for column in problem.split())
    return edges[cheapest_cuts(np.asarray(costs), pieces)]


def _costs(problem: Problem, edges: Floats, longest: int, unit: float) -> Floats:
    """The squared error of each run of cells, in multiples of `unit`."""
    survey, nodes = problem.survey, problem.nodes(edges[:-1], edges[1:], QUICK)
    x, weights = nodes.x.ravel() / np.abs(survey.ends).max(), nodes.factors.ravel() ** 2
    starts = np.arange(edges.size) * nodes.x.shape[1]

    factors = cell_factors(x, nodes.y.ravel() / unit, weights, starts, problem.degree)
    count = edges.size - 1
    costs = run_costs(factors, x[starts[:-1]], longest)
    span = np.arange(longest)
    for tail, order, runs in zip(
        problem.shape.tails, (1, -1), ((0 * span, span), (count - 1 - span, span)), strict=True
    ):
        if tail is not None:  # Sum from the tail's own end, where its misses are small.
            missed = (nodes.y - tail.at(nodes.x)) / unit
            mass, first, second = (
                (nodes.factors**2 * missed**k).sum(axis=1)[::order].cumsum() for k in range(3)
            )
            costs[runs] = (second - tail.movable * first**2 / mass)[:longest]
    return costs


def _descend(problem: Problem, start: Partition) -> Floats:
    points, unit = start.points, float(np.linalg.norm(start.errors))
    if points.size == 2 or unit == 0:
        return points
    widths = np.diff(points)
    reach = 0.45 * np.minimum(widths[:-1], widths[1:])
    reach[np.isin(points[1:-1], problem.survey.breaks)] = 0

    def moved(shifts: Floats) -> Floats:
        return points + np.pad(shifts * reach, 1)

    def total_and_gradient(shifts: Floats) -> tuple[float, Floats]:
        trial, total, slopes = moved(shifts), 0.0, np.zeros(reach.size)
        for column in problem.split():
            pieces = column.solve(trial[:-1], trial[1:])
            ends, y = pieces.end_values(), column.function(trial[1:-1])
            gains = ((ends[:-1, 1] - y) / unit) ** 2 - ((ends[1:, 0] - y) / unit) ** 2
            total += float(np.sum((pieces.errors / unit) ** 2))
            slopes += gains * column.factors(trial[1:-1], y) * reach
        return total, slopes

    best = scipy.optimize.minimize(
        total_and_gradient,
        np.zeros(reach.size),
        jac=True,
        bounds=[(-1, 1)] * reach.size,
        options={"maxfun": 40, "ftol": 1e-5, "gtol": 0},
    )
    return moved(best.x) if best.fun < 1 else points
