"""The best pieces of a given shape for weighted points, when the pieces depend on each other.

Smoothness is built into the basis. The rest of the shape becomes linear equalities and
inequalities.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from numpy.polynomial import chebyshev
from scipy import special

from pypace.fitting._metrics import Metric
from pypace.fitting._pieces import Pieces, chebyshev_in_powers, to_unit_interval
from pypace.fitting._shape import Conflict, Shape
from pypace.fitting._solver import Constraints, System, largest_by_group, piece_rows
from pypace.fitting._types import EPSILON, Floats

MAX_PROGRAMME = 600  # With more coefficients, a linear programme takes too long.

_LAWSON_ROUNDS = (5, 12)
"""The rounds for a rough fit and for a full one."""
_PARTS = 8
"""The parts of a piece whose Bernstein coefficients bound its values and slopes."""
_DAMPING = 1e-7  # Damping decides the coefficients that the points leave open.


def fit_spline(
    points: Floats,
    x: Floats,
    y: Floats,
    weights: Floats,
    degree: int,
    shape: Shape,
    metric: Metric,
    rough: bool = False,
    firm: bool = False,
) -> Pieces:
    """The pieces between `points` with the least sum of w e^2, or the least largest w |e|.

    x is sorted. A `rough` fit is quicker, and only serves to compare partitions. A full one raises
    `Conflict` if no pieces have the shape. A `firm` monotone fit gives up a little of its error to
    keep every slope away from zero, where rounding could turn it.
    """
    edges = np.unique(points) if shape.smooth >= 0 else points
    low, high, terms = edges[:-1], edges[1:], degree + 1
    piece = np.searchsorted(edges[1:-1], x, side="right")
    factors = metric.factors(y) * (np.sqrt(weights) if metric.squares else weights)
    values = chebyshev.chebvander(to_unit_interval(x, low[piece], high[piece]), degree)

    # The unknowns are scaled so that each one's largest effect on a weighted error is about 1.
    heaviest = largest_by_group(factors, piece, low.size)
    heaviest[heaviest == 0] = heaviest[heaviest > 0].min()
    basis = _basis(edges, degree, shape.smooth, heaviest)
    damping = scipy.sparse.diags((_DAMPING * heaviest[:, None] * np.arange(terms)).ravel()) @ basis
    rows, sides = _equalities(edges, terms, shape)
    equal = Constraints.normalised(rows @ basis, sides)

    def inequalities(rises: Floats) -> Constraints:
        rows, sides = _inequalities(edges, terms, shape, rises)
        return Constraints.normalised(rows @ basis, sides)

    design = piece_rows(values * factors[:, None], piece, low.size) @ basis
    system = System(
        design,
        y * factors,
        piece,
        damping.T @ damping,
        terms,
        equal,
        inequalities(np.zeros(low.size)),
    )

    unknowns = system.least_squares(np.ones(x.size), np.zeros(basis.shape[1]))
    if firm and shape.direction and degree and not rough:
        error, spans = np.abs(system.residual(unknowns)).max(), np.abs(basis @ unknowns)[1::terms]
        # Take the steepest lower bound on the slopes that adds little error.
        for share in (0.5, 0.1, 0.01):
            rises = share * np.minimum(spans, error / heaviest) * ~shape.is_tail(low.size)
            firmer = replace(system, above=inequalities(rises))
            trial = firmer.least_squares(np.ones(x.size), unknowns)
            if (
                firmer.broken_unknown(trial) is None
                and np.abs(firmer.residual(trial)).max() < 1.1 * error
            ):
                system, unknowns = firmer, trial
                break
    can_conflict = equal.sides.size or np.isfinite(shape.bounds).any()
    if can_conflict and not rough and (broken := system.broken_unknown(unknowns)) is not None:
        i = min(broken // (degree - shape.smooth), low.size - 1)
        raise Conflict(
            f"the constraints cannot hold together between x = {low[i]:.6g} and {high[i]:.6g}; "
            "allow more pieces or a higher degree"
        )
    if not metric.squares:
        unknowns = system.lawson(unknowns, _LAWSON_ROUNDS[not rough])
        if not rough and basis.shape[0] <= MAX_PROGRAMME:
            unknowns = system.minimax(unknowns)

    residual = np.abs(system.residual(unknowns))
    errors = largest_by_group(residual, piece, low.size)
    if metric.squares:
        errors *= np.sqrt(
            np.bincount(piece, (residual / np.where(errors, errors, 1)[piece]) ** 2, low.size)
        )
    if edges.size == points.size:
        return Pieces(low, high, (basis @ unknowns).reshape(-1, terms), errors)
    # An empty piece is the constant that the spline has there.
    source = np.searchsorted(edges[1:-1], points[:-1], side="right")
    found = Pieces(low[source], high[source], (basis @ unknowns).reshape(-1, terms)[source], errors)
    constants = found.at(points[:-1, None]) * np.eye(1, terms)
    coeffs = np.where(np.diff(points)[:, None] > 0, found.coeffs, constants)
    return Pieces(points[:-1], points[1:], coeffs, errors[source] * (np.diff(points) > 0))


def _basis(edges: Floats, degree: int, smooth: int, heaviest: Floats) -> Any:
    """The sparse matrix from the unknowns to all pieces' Chebyshev coefficients.

    B-splines of a high degree are ill-conditioned, so theirs stops at 2 * smooth + 1. The higher
    terms are bubbles, which vanish at a piece's ends together with `smooth` derivatives.
    """
    pieces, terms, order = edges.size - 1, degree + 1, min(degree + 1, 2 * smooth + 2)
    t = chebyshev.chebpts1(terms)
    bubbles = chebyshev.chebvander(t, degree).T[: terms - order] * (1 - t * t) ** (smooth + 1)
    functions = [np.broadcast_to(bubble, (pieces, terms)) for bubble in bubbles]
    if order:
        repeats = order - 1 - smooth
        knots = np.pad(edges.repeat(repeats), order - repeats, mode="edge")
        knots = knots[np.arange(pieces) * repeats + np.arange(2 * order)[:, None]]
        knots = to_unit_interval(knots, edges[:-1], edges[1:])[..., None]
        splines = [np.ones((pieces, terms))]
        for k in range(1, order):  # This is the recursion of Cox and de Boor.
            left, right = knots[order - k : order], knots[order : order + k]
            rising, falling = splines * (np.array([t - left, right - t]) / (right - left))
            splines = [falling[0], *(rising[:-1] + falling[1:]), rising[-1]]
        functions = splines[: smooth + 1] + functions + splines[smooth + 1 :]
    blocks = np.linalg.solve(chebyshev.chebvander(t, degree), np.stack(functions, axis=2))
    blocks[np.abs(blocks) < 4 * EPSILON * np.abs(blocks).max(axis=1, keepdims=True)] = 0
    step = degree - smooth
    sizes = largest_by_group(
        (np.abs(blocks).max(axis=1) * heaviest[:, None]).ravel(),
        (np.arange(pieces)[:, None] * step + np.arange(terms)).ravel(),
        (pieces - 1) * step + terms,
    )
    basis = piece_rows(blocks.reshape(-1, terms), np.arange(pieces).repeat(terms), pieces, step)
    basis.data /= sizes[basis.indices]
    return basis


def _equalities(edges: Floats, terms: int, shape: Shape) -> tuple[Any, Floats]:
    """Rows over the Chebyshev coefficients, and what each must give: tails, pins and the seam."""
    last, halves = edges.size - 2, np.diff(edges) / 2
    found: list[tuple[Any, Any]] = []

    def derivative(piece: int, t: float, order: int) -> Any:
        entries = np.asarray(chebyshev.chebval(t, chebyshev.chebder(np.eye(terms), order)))
        return piece_rows(entries[None], np.array([piece]), last + 1)

    for piece, tail in zip((0, last), shape.tails, strict=True):
        if tail is not None:
            line = np.zeros(terms + 1)
            line[:2] = (
                tail.slope * (edges[piece] + halves[piece]) + tail.intercept,
                tail.slope * halves[piece],
            )
            rows = piece_rows(np.eye(terms), np.full(terms, piece), last + 1)
            found.append((rows[int(tail.movable) :], line[int(tail.movable) : terms]))
    for pin in shape.pins:
        holders = {int(np.searchsorted(edges[1:-1], pin.x, side="right"))}
        if pin.zeros:  # The relative error must stay finite on both sides.
            holders.add(int(np.searchsorted(edges[1:-1], pin.x)))
        for piece in holders:
            t = (pin.x - edges[piece]) / (halves[piece] or 1) - 1
            for order in range(max(pin.zeros, 1)):
                found.append((derivative(piece, t, order), 0.0 if order else pin.y))
    for order in range(shape.smooth + 1 if shape.seam else 0):
        assert shape.seam is not None
        factor = shape.seam.gain * (halves[-1] / halves[0] / shape.seam.stretch) ** order
        found.append((derivative(last, 1, order) - factor * derivative(0, -1, order), 0.0))
    return _stacked(found, (last + 1) * terms)


def _inequalities(edges: Floats, terms: int, shape: Shape, rises: Floats) -> tuple[Any, Floats]:
    """Rows over the Chebyshev coefficients, and the least that each may give.

    A polynomial lies within its Bernstein coefficients, and rises if they do. Each piece must
    rise at a rate that adds up to its entry in `rises`, but for the slopes at smooth joints.
    """
    pieces, found = edges.size - 1, []
    if shape.has_inequalities:
        parts, k = _PARTS if terms > 2 else 1, np.arange(terms)
        powers = chebyshev_in_powers(
            np.full(parts, 2 / parts), np.arange(parts) * 2 / parts - 1, terms
        )
        bernstein = np.array(powers) @ (
            special.comb(k, k[:, None]) / special.comb(terms - 1, k)[:, None]
        )
        polygon = np.vstack([(-1.0) ** k, bernstein[:, :, 1:].reshape(terms, -1).T])
        size = len(polygon)
        rows = piece_rows(np.tile(polygon, (pieces, 1)), np.arange(pieces).repeat(size), pieces)
        for sign, bound in zip((1, -1), shape.bounds, strict=True):
            if np.isfinite(bound):
                found.append((sign * rows, np.full(rows.shape[0], sign * bound)))
        if shape.direction:
            steps, place = rows[1:] - rows[:-1], np.arange(1, rows.shape[0]) % size
            inner = (max(shape.smooth, 0) < place) & (place < size - max(shape.smooth, 0))
            least = inner * rises.repeat(size)[1:] / size
            kept = (place > 0) | (shape.smooth < 0)  # Place 0 is the jump between two pieces.
            found.append((shape.direction * steps[kept], least[kept]))
            if shape.seam and shape.smooth < 0:
                found.append(
                    (shape.direction * (shape.seam.gain * rows[0] - rows[-1]), np.zeros(1))
                )
    return _stacked(found, pieces * terms)


def _stacked(found: list[tuple[Any, Any]], columns: int) -> tuple[Any, Floats]:
    if not found:
        return scipy.sparse.csr_matrix((0, columns)), np.zeros(0)
    rows, sides = zip(*found, strict=True)
    return scipy.sparse.vstack(rows, format="csr"), np.hstack(sides)
