"""The steps that every search takes: first cuts, real pieces, and dropping bits at the end."""

from __future__ import annotations

import numpy as np

from pypace.fitting._metrics import ABSOLUTE, LEAST_SQUARES
from pypace.fitting._progress import Progress
from pypace.fitting._shape import Shape
from pypace.fitting._types import Indices
from pypace.fitting.fixed.codes import Codes, Corridor
from pypace.fitting.fixed.cover import Cover
from pypace.fitting.fixed.lattice import Lattice
from pypace.fitting.fixed.narrowing import narrowed
from pypace.fitting.fixed.pieces import Fit, Pieces
from pypace.fitting.samples._cuts import even_cells
from pypace.fitting.samples._samples import Samples
from pypace.fitting.samples._search import Search as RealSearch

PRECISION = 1e-3
"""Of a piece's end, as a share of its length."""
NEGLIGIBLE = 1 / 16
"""An error that does not matter, in last places."""
MANY_PIECES = 64
"""With more, the best cuts gain too little to be worth their time."""
_COVERED_PIECES = 500  # Dropping bits may make covers of so many pieces in all, or 20 small ones.


class Search:
    """What the searches for a size and for a tolerance share. `cap` is `coeff_bits`."""

    def __init__(self, codes: Codes, cap: int | None, progress: Progress) -> None:
        self.codes, self.cap, self.progress = codes, cap, progress
        self.goal, self.task = codes.goal(), codes.task
        self.squares = codes.task.metric.squares

    def narrowed_within(self, fit: Fit, corridor: Corridor, cover: Cover | None) -> Fit:
        """With the fewest bits that stay in a corridor, and the least error that those allow."""
        self.progress.stage = "narrowing the coefficients"
        degree, budget = fit.lattice.degree, _COVERED_PIECES
        real = self.pieces(fit.cuts, degree, corridor)

        def attempt(lattice: Lattice, latest: Fit) -> Fit | None:
            nonlocal real, budget
            if real.cuts is not latest.cuts:
                real = self.pieces(latest.cuts, degree, corridor)
            found = real.best(lattice, corridor)
            if found or cover is None or (budget := budget - max(latest.pieces, 25)) < 0:
                return found
            return cover(lattice, latest.cuts, latest.pieces, 0.15 / latest.pieces)

        fit = narrowed(fit, attempt)
        return self.pieces(fit.cuts, degree).best(fit.lattice, corridor, fit.coeffs) or fit

    def first_cuts(self, pieces: int, degree: int) -> Indices:
        codes, partition = self.codes, self.task.partition
        size = codes.size
        if not isinstance(partition, str):
            inner = np.searchsorted(codes.inputs, partition[1:-1])
        elif pieces >= size:
            inner = np.arange(size)
        elif partition == "uniform" and pieces.bit_count() == 1:
            # The pieces are slices of a power of two of codes. The last may have one more.
            inner = np.arange(0, size - 1, 1 << ((size - 2) // pieces).bit_length())
        elif partition == "uniform":
            inner = np.arange(pieces) * size // pieces
        else:
            return self._free_cuts(pieces, degree)
        return np.union1d(inner, [0, size]).astype(np.intp)

    def _free_cuts(self, pieces: int, degree: int) -> Indices:
        """Those of the best real pieces. Rough ones do where they leave little but rounding."""
        codes = self.codes
        (targets, factors), x = codes.goal(pinned=False), np.arange(codes.size, dtype=np.float64)
        samples = Samples(x, targets[None] / codes.y.most, factors ** (1 + self.squares))
        if pieces > MANY_PIECES:
            cuts = even_cells(samples, pieces, degree)
            if self.pieces(cuts, degree).ideal.errors.max() < NEGLIGIBLE * factors.min():
                return cuts
        search = RealSearch(samples, degree, Shape(), LEAST_SQUARES if self.squares else ABSOLUTE)
        points = search.best_points(x[[0, -1]], pieces, thorough=False, tame=False)
        return np.union1d(np.ceil(points[:-1]), codes.size).astype(np.intp)

    def pieces(self, cuts: Indices, degree: int, corridor: Corridor | None = None) -> Pieces:
        """Those for the metric, or else for the middle of a corridor."""
        if corridor is None:
            return Pieces(self.codes, self.goal, cuts, degree, self.squares)
        return Pieces(self.codes, corridor.goal, cuts, degree, squares=False)

    def capped(self, fit: Fit) -> list[Lattice]:
        """The lattices to try for `coeff_bits`, or none if the fit keeps to it."""
        return [] if self.cap is None else fit.lattice.capped(self.cap, fit.coeffs)
