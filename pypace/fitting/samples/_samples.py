"""Weighted samples, and a few thousand stand-ins that a fit can use in place of millions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pypace.fitting._types import Floats, Indices
from pypace.fitting.partition.dynamic import cell_factors

_ROWS_AT_A_TIME = 1 << 16  # Batches keep memory from growing with the samples.
_MAX_NODES = 6
_GROWTH = 1.5  # Cells grow by this factor away from a partition point.


@dataclass(frozen=True)
class Samples:
    """Columns of values y (C, N), at ascending x (N,) with weights (N,)."""

    x: Floats
    y: Floats
    weights: Floats

    @property
    def size(self) -> int:
        return self.x.size

    @cached_property
    def spread(self) -> float:
        return float(np.ptp(self.y, axis=1).max(initial=0))

    def __getitem__(self, index: slice | Indices) -> "Samples":
        return Samples(self.x[index], self.y[:, index], self.weights[index])

    def merged(self) -> "Samples":
        """With one weighted mean for each x, which has the same least-squares fits."""
        starts = np.flatnonzero(np.diff(self.x, prepend=-np.inf))
        if starts.size == self.size:
            return self
        weights = np.add.reduceat(self.weights, starts)
        means = np.add.reduceat(self.weights * self.y, starts, axis=1) / weights
        return Samples(self.x[starts], means, weights)

    def cell_starts(self, cells: int, points: Floats, finest: int) -> Indices:
        """Indices that cut the samples into cells, none of which reaches across one of `points`.

        They are short in x, in samples and beside their piece, and shrink to `finest` at a point.
        """
        even = np.searchsorted(self.x, np.linspace(self.x[0], self.x[-1], cells // 4, False))
        counted = np.linspace(0, self.size, cells + 1).astype(np.intp)
        steps = np.log(max(self.size / cells / finest, 1)) / np.log(_GROWTH)
        ways = np.cumsum(finest * _GROWTH ** np.arange(np.ceil(steps))).astype(np.intp)
        cuts = np.searchsorted(self.x, points)
        within = np.linspace(cuts[:-1], cuts[1:], cells // cuts.size + 1).astype(np.intp)
        near = (cuts[:, None] + np.hstack([-ways, 0, ways])).clip(0, self.size)
        return np.unique(np.concatenate([even, counted, within.ravel(), near.ravel()]))

    def condensed(self, count: int, points: Floats, degree: int) -> "Samples":
        """About `count` stand-ins, on which pieces at `points` have the same least-squares fit.

        Each cell becomes the nodes and weights of its own Gauss rule. The x have to be distinct.
        """
        if self.size <= 2 * count:
            return self
        nodes = int(np.clip(degree + 1, 2, _MAX_NODES))
        starts = self.cell_starts(count // nodes, points, 2 * nodes)
        counts = np.diff(starts)
        is_large = counts > 2 * nodes
        parts = [self[np.flatnonzero(np.repeat(~is_large, counts))]]
        large = self[np.flatnonzero(np.repeat(is_large, counts))]
        starts = np.append(0, counts[is_large].cumsum())
        batches = np.unique(np.searchsorted(starts, [*range(0, large.size, _ROWS_AT_A_TIME)]))
        for batch in np.split(np.arange(starts.size - 1), batches):
            if batch.size:
                own = starts[batch[0] : batch[-1] + 2]
                parts.append(large[own[0] : own[-1]]._gauss_rules(own - own[0], nodes))
        fields = zip(*((part.x, part.y, part.weights) for part in parts), strict=True)
        joined = Samples(*map(np.hstack, fields))
        return joined[np.argsort(joined.x, kind="stable")].merged()

    def _gauss_rules(self, starts: Indices, nodes: int) -> "Samples":
        """Golub and Welsch's method, which reads each cell's Jacobi matrix off its QR factor."""
        low, high = self.x[starts[:-1], None], self.x[starts[1:] - 1, None]
        counts, k = np.diff(starts), np.arange(nodes)
        unit = (self.x - low.repeat(counts)) / (high - low).repeat(counts)
        each = np.array([cell_factors(unit, y, self.weights, starts, nodes) for y in self.y])
        each *= np.copysign(1, np.diagonal(each, axis1=2, axis2=3))[..., None]
        factors = each[0]  # The factors for each y differ only in their last column.
        diagonal = np.maximum(factors[:, k, k], 1e-14 * factors[:, :1, 0])
        jacobi = np.zeros((counts.size, nodes, nodes))
        jacobi[:, k, k] = np.diff(factors[:, k, k + 1] / diagonal, prepend=0)
        jacobi[:, k[1:], k[:-1]] = diagonal[:, 1:] / diagonal[:, :-1]
        unit, vectors = np.linalg.eigh(jacobi)
        # These are square roots of the weights, with either sign.
        roots = vectors[:, 0] * diagonal[:, :1]
        y = (each[..., None, :nodes, -1] @ vectors)[..., 0, :] / roots
        x = (low + unit * (high - low)).clip(low, high)
        used = np.abs(vectors[:, 0]) > 1e-8
        return Samples(x[used], y[:, used], roots[used] ** 2)

    def extremes(self, count: int, points: Floats, residuals: Floats) -> Indices:
        """About `count` samples that decide a minimax fit: each cell's extreme residuals (C, N)."""
        if self.size <= 2 * count:
            return np.arange(self.size)
        starts = self.cell_starts(count // 2, points, 1)
        found = []
        for signed in (residuals.max(axis=0), -residuals.min(axis=0)):
            peaks = np.maximum.reduceat(signed, starts[:-1]).repeat(np.diff(starts))
            hits = np.flatnonzero(signed == peaks)
            found.append(hits[np.searchsorted(hits, starts[:-1])])
        return np.union1d(*found)
