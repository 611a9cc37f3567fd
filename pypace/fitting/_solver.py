"""Banded linear systems with constraints, solved for least squares or for minimax.

A minimax solution starts from least squares. Lawson's reweighting brings that near the optimum,
and a linear programme finishes it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from pypace.fitting._types import EPSILON, Floats, Indices, Mask

_MAX_DENSE = 1 << 21
"""The most entries in a dense matrix. Storing the pieces mends what this limit leaves broken."""


def largest_by_group(values: Floats, group: Indices, groups: int) -> Floats:
    largest = np.zeros(groups)
    np.maximum.at(largest, group, values)
    return largest


def piece_rows(entries: Floats, piece: Indices, pieces: int, step: int | None = None) -> Any:
    """A sparse matrix whose row i holds `entries[i]` in the columns of piece `piece[i]`.

    Each piece's columns begin `step` after those of the one before.
    """
    count, terms = entries.shape
    step = terms if step is None else step
    columns = (piece[:, None] * step + np.arange(terms)).ravel()
    size = (count, (pieces - 1) * step + terms)
    return scipy.sparse.csr_matrix((entries.ravel(), columns, np.arange(count + 1) * terms), size)


@dataclass(frozen=True)
class Constraints:
    """Sparse rows over the unknowns, and their right sides."""

    rows: Any
    sides: Floats

    @classmethod
    def normalised(cls, rows: Any, sides: Floats) -> "Constraints":
        owner = np.arange(sides.size).repeat(np.diff(rows.indptr))
        sizes = largest_by_group(np.abs(rows.data), owner, sides.size)
        sizes[sizes == 0] = 1
        rows.data /= sizes[owner]
        return cls(rows, sides / sizes)

    def misses(self, unknowns: Floats, roundoff: float = 8 * EPSILON) -> Floats:
        """How much each row falls short of its side, or 0 where rounding explains that."""
        if not self.sides.size:
            return self.sides
        misses = self.sides - self.rows @ unknowns
        return np.where(np.abs(misses) > roundoff * (abs(self.rows) @ np.abs(unknowns)), misses, 0)


@dataclass(frozen=True)
class System:
    """The weighted errors `y - design @ unknowns`, and the constraints on the unknowns."""

    design: Any
    y: Floats
    piece: Indices
    """The piece that each row belongs to."""
    damping: Any
    terms: int
    equal: Constraints
    above: Constraints

    def residual(self, unknowns: Floats) -> Floats:
        return np.asarray(self.y - self.design @ unknowns)

    def broken_unknown(self, unknowns: Floats) -> int | None:
        """One of the unknowns in the constraint that is broken most, if any is to speak of."""
        misses = np.append(
            np.abs(self.equal.misses(unknowns, 1e-7)), self.above.misses(unknowns, 1e-7)
        )
        slight = 1e-4 * np.abs(self.residual(unknowns)).max() + 1e-12 * np.abs(self.y).max()
        if misses.max(initial=0) <= slight:
            return None
        rows = scipy.sparse.vstack([self.equal.rows, self.above.rows], format="csr")
        return int(rows[misses.argmax()].indices.min())

    def least_squares(self, weights: Floats, start: Floats) -> Floats:
        """The unknowns with the least sum of weighted squares.

        With the Cholesky factor L of the normal equations, a change d to the free optimum costs
        |L'd|^2. So the constraints ask for the shortest vector L'd that meets them.
        """
        weighted = self.design.copy()
        weighted.data *= weights.repeat(np.diff(weighted.indptr))
        normal = self.design.T @ weighted + self.damping
        band = np.array([np.pad(normal.diagonal(k), (0, k)) for k in range(self.terms)])
        band[0] = band[0] * (1 + 1e-14) + 1e-20
        factor = scipy.linalg.cholesky_banded(band, lower=True, check_finite=False)

        def divided(vectors: Floats, transposed: str = "N") -> Floats:
            return np.asarray(
                scipy.linalg.lapack.dtbtrs(factor, vectors, uplo="L", trans=transposed)[0]
            )

        unknowns = start
        for _ in range(1 if start.any() else 3):  # The later passes undo damping and rounding.
            unknowns = unknowns + divided(divided(weighted.T @ self.residual(unknowns)), "T")

        # This will be an orthonormal basis of what the equalities decide.
        fixed = np.zeros((start.size, 0))
        if self.equal.sides.size:
            columns = divided(self.equal.rows.T.toarray())
            lengths = np.linalg.norm(columns, axis=0) + 1e-300
            left, sizes, right = np.linalg.svd(columns / lengths, full_matrices=False)
            kept = sizes > 1e-12
            fixed = left[:, kept]
            for _ in range(2):
                shares = right[kept] @ (self.equal.misses(unknowns, 0) / lengths) / sizes[kept]
                unknowns = unknowns + divided(fixed @ shares, "T")

        free, active, needed = unknowns, np.zeros(0, np.intp), self.above.misses(unknowns)
        for attempt in range(32):
            misses = self.above.misses(unknowns)
            peaks = _peaks(misses)
            broken = peaks & (misses > 0)
            if np.isin(np.flatnonzero(broken), active).all():
                break
            # Mending one row tends to break the next tight one, so take ever more of those too.
            near = scipy.ndimage.maximum_filter1d(broken, 2 ** min(attempt, 10) + 1)
            active = np.union1d(active, np.flatnonzero(near & peaks & (misses > -misses.max())))
            if active.size * start.size > _MAX_DENSE:
                break
            columns = divided(self.above.rows[active].T.toarray())
            lengths = np.linalg.norm(columns, axis=0)
            columns -= fixed @ (fixed.T @ columns)
            movable = np.linalg.norm(columns, axis=0) > 1e-6 * lengths
            step = _shortest((columns / lengths)[:, movable], (needed[active] / lengths)[movable])
            if step is None:
                break
            unknowns = free + divided(step, "T")
        return unknowns

    def lawson(self, unknowns: Floats, rounds: int) -> Floats:
        """Nearly minimax unknowns, by least squares with weights that grow where errors peak."""
        pieces = int(self.piece[-1]) + 1
        best, weights = unknowns, np.ones(self.y.size)
        errors = np.abs(self.residual(unknowns))
        least = errors.max()
        for _ in range(rounds if least > 4 * EPSILON * np.abs(self.y).max() else 0):
            peaks = largest_by_group(errors, self.piece, pieces)[self.piece] + 1e-9 * least
            weights *= (errors / peaks) ** 1.5 + 1e-3
            weights *= (peaks / peaks.max() + 1e-3) / np.bincount(self.piece, weights)[self.piece]
            unknowns = self.least_squares(weights, unknowns)
            errors = np.abs(self.residual(unknowns))
            if errors.max() < least:
                best, least = unknowns, errors.max()
        return best

    def minimax(self, start: Floats) -> Floats:
        """The unknowns with the least largest error, and then the least errors in each piece.

        The linear programme has only the rows at which errors have peaked, and grows until no
        other row exceeds them.
        """
        residual, pieces = self.residual(start), int(self.piece[-1]) + 1
        unit = np.abs(residual).max()
        if unit <= 100 * EPSILON * np.abs(self.y).max():
            return start
        slack = -self.above.misses(start) / unit
        near = np.flatnonzero(slack < 1e3)
        cost = np.concatenate([np.zeros(start.size), np.full(pieces, 0.01 / pieces), [1]])
        equal = scipy.sparse.hstack(
            [self.equal.rows, scipy.sparse.csr_matrix((self.equal.sides.size, pieces + 1))]
        )
        best, latest = start, residual
        # These mark the rows that are bounded from above, and those bounded from below.
        chosen = np.zeros((2, residual.size), dtype=bool)
        chosen[:, :: max(1, residual.size // (2 * pieces * self.terms))] = True
        for _ in range(8):
            chosen |= [_peaks(latest) & (latest > 0), _peaks(-latest) & (latest < 0)]
            side, row = np.nonzero(chosen)
            signs = 1.0 - 2 * side
            result = scipy.optimize.linprog(
                cost,
                A_ub=scipy.sparse.bmat(
                    [
                        [
                            scipy.sparse.diags(-signs) @ self.design[row],
                            piece_rows(-np.ones((row.size, 1)), self.piece[row], pieces),
                            None,
                        ],
                        [None, scipy.sparse.eye(pieces), -np.ones((pieces, 1))],
                        [-self.above.rows[near], None, None],
                    ]
                ),
                b_ub=np.concatenate([-signs * residual[row] / unit, np.zeros(pieces), slack[near]]),
                A_eq=equal,
                b_eq=np.zeros(equal.shape[0]),
                bounds=[(-50, 50)] * start.size + [(0, None)] * (pieces + 1),
            )
            if not result.success:
                break
            unknowns = start + unit * result.x[: start.size]
            latest = self.residual(unknowns)
            if np.abs(latest).max() < np.abs(self.residual(best)).max():
                best = unknowns
            if np.abs(self.residual(best)).max() < 1.002 * unit * result.x[-1]:
                break
        return best


def _peaks(values: Floats) -> Mask:
    """Which values are no less than their neighbours."""
    padded = np.pad(values, 1, constant_values=-np.inf)
    return values >= np.maximum(padded[:-2], padded[2:])


def _shortest(columns: Floats, sides: Floats) -> Floats | None:
    """The shortest u with `columns.T @ u >= sides`, or None, by Lawson and Hanson's method."""
    unit = sides.max(initial=0)
    if unit == 0:
        return None
    matrix, last = np.vstack([columns, sides / unit]), np.eye(1, len(columns) + 1, len(columns))[0]
    try:
        residual = (
            matrix @ scipy.optimize.nnls(matrix, last, maxiter=30 * sides.size + 100)[0] - last
        )
    except RuntimeError:
        return None
    return None if residual[-1] > -1e-12 else np.asarray(residual[:-1] * (unit / -residual[-1]))
