"""Pieces that meet: choose the value at each point, then fit each piece through its two."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pypace.fitting._problem import SEARCH, Effort, Pieces, Problem, Samples, bubbles
from pypace.fitting._remez import chebyshev_basis, combine
from pypace.fitting._types import Floats, Mask

_MAX_LINEAR_PROGRAM = 600  # coefficients
_LINEAR_PROGRAM_EFFORT = Effort(nodes_per_term=10, landmarks=16, exchanges=0, slack=0)


@dataclass(frozen=True)
class Continuous:
    problem: Problem
    exact_ends: bool  # a reduced range joins its scaled copies there

    def errors(self, points: Floats) -> Floats:
        return self._through(points, self._average_values(points), SEARCH).errors

    def solve(self, points: Floats, effort: Effort) -> Pieces:
        values = self._average_values(points)
        pieces = self._through(points, values, effort)
        least_squares = self.problem.metric.squares
        too_large = not least_squares and pieces.coeffs.size > _MAX_LINEAR_PROGRAM
        if too_large or pieces.errors.max() <= 100 * self.problem.rounding:
            return pieces
        better = self._through(points, values + self._corrections(pieces, values), effort)
        return better if least_squares or better.errors.max() < pieces.errors.max() else pieces

    def _through(self, points: Floats, values: Floats, effort: Effort) -> Pieces:
        ends = np.column_stack([values[:-1], values[1:]])
        return self.problem.solve(points[:-1], points[1:], effort, ends)

    def _average_values(self, points: Floats) -> Floats:
        """Halfway between the ends of independent pieces: nearly the best where errors are even."""
        ends = self.problem.solve(points[:-1], points[1:]).end_values()
        values = np.concatenate([ends[:1, 0], ends[:-1, 1] / 2 + ends[1:, 0] / 2, ends[-1:, 1]])
        left, right = self.problem.tails
        if left is not None:
            values[1] = ends[0, 1]
        if right is not None:
            values[-2] = ends[-1, 0]
        if self.exact_ends:
            values[[0, -1]] = self.problem.target(points[[0, -1]])
        return values

    def _fixed_values(self, count: int) -> Mask:
        left, right = self.problem.tails
        fixed = np.zeros(count, dtype=bool)
        fixed[[0, -1]] = self.exact_ends
        fixed[:2] |= left is not None
        fixed[-2:] |= right is not None
        return fixed

    def _corrections(self, pieces: Pieces, values: Floats) -> Floats:
        """What to add to the values at the points, from one problem over all the pieces."""
        problem = self.problem
        samples = problem.sample(pieces.low, pieces.high, _LINEAR_PROGRAM_EFFORT)
        basis = chebyshev_basis(samples.t, problem.degree + 1)
        unit = pieces.errors.max()
        residual = (samples.y - combine(pieces.coeffs, basis)) * samples.weights / unit
        sizes = np.abs(values) if problem.metric.relative else np.ones(values.size)
        sizes[self._fixed_values(values.size)] = 0
        design = _design_matrix(samples, basis, sizes)
        solve = _least_squares if problem.metric.squares else _minimax
        return np.asarray(solve(design, residual)[: values.size] * sizes * unit)


def _design_matrix(samples: Samples, basis: Floats, sizes: Floats) -> Any:
    """Sparse, with a row for each node, and a column for each point's hat and then each bubble."""
    from scipy import sparse

    count, terms, nodes = basis.shape
    hats = np.stack([(1 - samples.t) * sizes[:-1, None], (1 + samples.t) * sizes[1:, None]], axis=1)
    inside = bubbles(basis) / samples.weights.max(axis=1)[:, None, None]
    entries = np.concatenate([hats / 2, inside], axis=1) * samples.weights[:, None]
    piece = np.arange(count)[:, None]
    columns = np.hstack(
        [piece + np.arange(2), count + 1 + piece * (terms - 2) + np.arange(terms - 2)]
    )
    rows = np.arange(count * nodes).reshape(count, 1, nodes)
    indices = [index.ravel() for index in np.broadcast_arrays(rows, columns[..., None])]
    return sparse.csr_matrix((entries.ravel(), tuple(indices)))


def _least_squares(design: Any, residual: Floats) -> Floats:
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    normal = design.T @ design
    unused = sparse.diags((normal.diagonal() == 0).astype(float))
    return np.asarray(spsolve((normal + unused).tocsc(), design.T @ residual.ravel()))


def _minimax(design: Any, residual: Floats) -> Floats:
    """Least largest error and, with a light weight, least errors in the other pieces too."""
    from scipy import sparse
    from scipy.optimize import linprog

    count, nodes = residual.shape
    own_level = sparse.kron(sparse.eye(count), np.ones((nodes, 1)))
    result = linprog(
        np.concatenate([np.zeros(design.shape[1]), np.full(count, 0.01 / count), [1]]),
        A_ub=sparse.bmat(
            [
                [design, -own_level, None],
                [-design, -own_level, None],
                [None, sparse.eye(count), -np.ones((count, 1))],
            ]
        ),
        b_ub=np.concatenate([residual.ravel(), -residual.ravel(), np.zeros(count)]),
        bounds=(None, None),
    )
    return np.asarray(result.x) if result.success else np.zeros(design.shape[1])
