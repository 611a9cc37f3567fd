"""The best integer polynomials between given cuts, and better cuts for a coarse lattice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pypace._spec.fixed import SUM_BITS
from pypace.fitting._metrics import ABSOLUTE, LEAST_SQUARES
from pypace.fitting._types import Floats, Indices
from pypace.fitting.fixed.codes import Codes, Corridor, Goal
from pypace.fitting.fixed.lattice import Ideals, Lattice, ideals

if TYPE_CHECKING:
    from pypace._spec.circuit import Integers

_TRIED_PIECES = 6000  # In each round of moving the cuts.
_WORTH_WIDENING = 0.3  # in last places
_NODES = 64  # A longer piece is judged on a sample of its codes while the cuts move.


class Fit(NamedTuple):
    """Pieces between the indices `cuts` (P+1,), with coefficients (D+1, P) on a lattice."""

    cuts: Indices
    coeffs: Integers
    lattice: Lattice

    @property
    def pieces(self) -> int:
        return self.cuts.size - 1

    def misses(self, codes: Codes, goal: Goal) -> Floats:
        """By how much each code's result misses a goal."""
        counts = np.diff(self.cuts)
        offsets = np.arange(codes.size) - self.cuts[:-1].repeat(counts)
        results = self.lattice.results(codes, self.coeffs.repeat(counts, axis=1), offsets)
        return goal.misses(results)


class Pieces:
    """The real polynomials that come nearest to a goal between some cuts."""

    def __init__(self, codes: Codes, goal: Goal, cuts: Indices, degree: int, squares: bool) -> None:
        self._codes, self._goal, self._squares, self.cuts = codes, goal, squares, cuts
        self._batches = [
            (chosen, nodes, ideals(goal, cuts[chosen], cuts[chosen + 1], nodes, degree, squares))
            for chosen, nodes in _batches(cuts, degree)
        ]
        order = np.argsort(np.concatenate([chosen for chosen, _, _ in self._batches]))
        fields = zip(*(ideal for _, _, ideal in self._batches), strict=True)
        self.ideal = Ideals(*(np.concatenate(field)[order] for field in fields))

    def rounded(self, lattice: Lattice) -> Fit:
        """The best on a lattice."""
        fit = self.best(lattice)
        assert fit is not None
        return fit

    def finest(self) -> Fit:
        """The best on any lattice. Its sums are wider than float32's only where that pays."""
        narrow, wide = (
            self.rounded(Lattice.finest(self.ideal.coeffs, self.ideal.spans, bits))
            for bits in SUM_BITS.values()
        )
        metric, factors = LEAST_SQUARES if self._squares else ABSOLUTE, self._goal.factors
        before, after = (metric.total(f.misses(self._codes, self._goal)) for f in (narrow, wide))
        place = metric.total(factors) if self._squares else np.median(factors)
        return wide if before - after > _WORTH_WIDENING * place else narrow

    def best(
        self, lattice: Lattice, corridor: Corridor | None = None, known: Integers | None = None
    ) -> Fit | None:
        """The best on a lattice, among its candidates and the `known` coefficients.

        It is None if some piece has none that stays in the corridor.
        """
        coeffs = np.empty((lattice.degree + 1, self.cuts.size - 1), np.int64)
        for chosen, nodes, ideal in self._batches:
            candidates = lattice.candidates(ideal)
            if known is not None:
                candidates = np.concatenate([known[:, chosen, None], candidates], axis=2)
            # The last code stands in for the nodes beyond its piece.
            index = np.minimum(nodes, self.cuts[chosen + 1, None] - 1)[:, None]
            results = lattice.results(self._codes, candidates[..., None], index - index[..., :1])
            costs = _costs(self._goal, results, index, index == nodes[:, None], self._squares)
            if corridor is not None:
                costs[~corridor.holds(results, index).all(axis=2)] = np.inf
                if np.isinf(costs.min(axis=1)).any():
                    return None
            coeffs[:, chosen] = candidates[:, np.arange(chosen.size), costs.argmin(axis=1)]
        return Fit(self.cuts, coeffs, lattice)


def _batches(cuts: Indices, degree: int) -> Iterator[tuple[Indices, Indices]]:
    """Pieces of about one length, with rows of nodes that begin with all of their codes."""
    lengths = np.maximum(np.diff(cuts), degree + 2)
    classes = np.ceil(2 * np.log2(lengths))
    for each in np.unique(classes):
        chosen = np.flatnonzero(classes == each)
        yield chosen, cuts[chosen, None] + np.arange(lengths[chosen].max())


def _costs(goal: Goal, results: Integers, index: Indices, counts: Floats, squares: bool) -> Floats:
    """The squared error of each candidate. Each node counts for this many codes."""
    misses = goal.misses(results, index) ** 2
    return np.asarray((misses * counts).sum(axis=2) if squares else misses.max(axis=2))


def moved_cuts(codes: Codes, goal: Goal, fit: Fit, reach: float, squares: bool) -> Indices:
    """The best cuts by dynamic programming. Each may move by this share of a piece."""
    cuts, lattice = fit.cuts, fit.lattice
    half = int(np.clip(np.sqrt(_TRIED_PIECES / fit.pieces) / 2, 1, 16))
    lengths = np.diff(cuts)
    strides = np.ceil(np.minimum(lengths[:-1], lengths[1:]) * reach / half).astype(np.intp)
    places = cuts[:, None] + np.pad(strides, 1)[:, None] * np.arange(-half, half + 1)
    starts, stops = np.broadcast_arrays(places[:-1, :, None], places[1:, None])
    is_piece = (starts >= 0) & (starts < stops) & (stops <= codes.size)
    starts, stops = starts[is_piece], stops[is_piece]

    spacing = np.maximum((stops - starts - 1) / (_NODES - 1), 1)[:, None]
    nodes = starts[:, None] + np.rint(spacing * np.arange(_NODES)).astype(np.intp)
    candidates = lattice.candidates(ideals(goal, starts, stops, nodes, lattice.degree, squares))
    index = np.minimum(nodes, stops[:, None] - 1)[:, None]
    results = lattice.results(codes, candidates[..., None], index - index[..., :1])
    counts = (index == nodes[:, None]) * np.maximum((stops - starts) / _NODES, 1)[:, None, None]
    costs = np.full(is_piece.shape, np.inf)
    costs[is_piece] = _costs(goal, results, index, counts, squares).min(axis=1)

    totals, choices = np.zeros(places.shape[1]), []
    for piece in costs:
        joined = (np.add if squares else np.maximum)(totals[:, None], piece)
        choices.append(joined.argmin(axis=0))
        totals = joined.min(axis=0)
    path = [0]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return np.asarray(places[np.arange(cuts.size), path[::-1]])
