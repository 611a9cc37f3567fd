"""Covers the codes from the left with the longest integer polynomials that stay in a corridor."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pypace._spec.circuit import sums
from pypace.fitting._progress import Progress
from pypace.fitting._types import Indices
from pypace.fitting.fixed.codes import Codes, Corridor
from pypace.fitting.fixed.lattice import Lattice, ideals
from pypace.fitting.fixed.pieces import Fit

if TYPE_CHECKING:
    from pypace._spec.circuit import Integers

_FIRST_LENGTHS = np.array([0.6, 0.85, 0.94, 0.98, 1.01, 1.05, 1.15, 1.5])
"""The first lengths to try, as shares of the expected one."""
_LONGER = np.geomspace(1.1, 4, 8)
_FAR = 1 << 40
_BETWEEN = np.arange(1, 8) / 8
_STEPS_BACK = np.array([0, 1 / 64, 1 / 16])
"""Earlier starts to try if the constant coefficient is coarse, as shares of a piece."""
_LAST_STARTS = 16  # If those get nowhere, so many are tried from all of the previous piece.


class _Piece(NamedTuple):
    start: int
    stop: int
    coeffs: Integers


class Cover:
    """Makes covers of one corridor."""

    def __init__(self, codes: Codes, corridor: Corridor, progress: Progress) -> None:
        self._codes, self._corridor, self._goal = codes, corridor, corridor.goal
        self._progress = progress
        # Where y saturates into the corridor, any sum beyond will do.
        self._low = np.where(corridor.low > codes.least, corridor.low, -_FAR).astype(np.int64)
        self._high = np.where(corridor.high < codes.most, corridor.high, _FAR).astype(np.int64)

    def __call__(self, lattice: Lattice, guide: Indices, most: int, precision: float) -> Fit | None:
        """The fewest pieces, unless they are more than `most`.

        `guide` has cuts like theirs. Each end is found to `precision`, as a share of its piece.
        """
        size, numbers = self._codes.size, np.arange(guide.size)
        openings, pieces, at = self._openings(lattice), list[_Piece](), 0
        while at < size:
            expected = np.interp(np.interp(at, guide, numbers) + 1, numbers, guide) - at
            after = pieces[-1].start if pieces else -1
            usable = openings[slice(*np.searchsorted(openings, [after, at], side="right"))]
            if len(pieces) == most or not usable.size:
                return None
            backs = _STEPS_BACK[: 1 if openings.size == size else None] * expected
            near = np.searchsorted(usable, usable[-1] - backs)
            for chosen in near, np.linspace(0, usable.size - 1, _LAST_STARTS).astype(np.intp):
                piece = self._longest(lattice, np.unique(usable[chosen]), at, expected, precision)
                if piece.stop > at:
                    break
            else:
                return None
            pieces.append(piece)
            at = piece.stop
            self._progress.advance(0)
        cuts = np.array([*(piece.start for piece in pieces), size])
        return Fit(cuts, np.column_stack([piece.coeffs for piece in pieces]), lattice)

    def _openings(self, lattice: Lattice) -> Indices:
        """The codes at which a piece can start: there its constant alone is the result."""
        least, most = lattice.ranges
        words = np.rint(np.ldexp(self._goal.targets, lattice.guard_bits - lattice.zeros[-1]))
        constants = words.clip(least[-1], most[-1]).astype(np.int64) << lattice.zeros[-1]
        results = lattice.results(self._codes, constants[None], np.zeros(1, np.int64))
        return np.flatnonzero(self._corridor.holds(results, ...))

    def _longest(
        self, lattice: Lattice, starts: Indices, at: int, expected: float, precision: float
    ) -> _Piece:
        """The piece from one of these starts that gets furthest beyond `at`."""
        best, beyond = _Piece(at, at, np.zeros(0, np.int64)), self._codes.size + 1
        trials, failed = at + expected * _FIRST_LENGTHS, beyond
        cells = int(np.clip(2 / np.sqrt(precision), 32, 256))
        while True:
            stops = np.unique(np.ceil(trials).clip(best.stop + 1, failed - 1)).astype(np.intp)
            found = self._best_of(lattice, starts, stops, cells)
            best = found if found.stop > best.stop else best
            failed = stops[stops > best.stop].min(initial=failed)
            # One piece less is worth finding the last one's end to the code.
            if failed - best.stop <= 1 + precision * (best.stop - at) * (failed < beyond - 1):
                return best
            if failed == beyond:
                trials = at + (best.stop - at) * _LONGER
            else:
                trials = best.stop + (failed - best.stop) * _BETWEEN

    def _best_of(self, lattice: Lattice, starts: Indices, stops: Indices, cells: int) -> _Piece:
        """Fits a piece from each start to each stop, and sees how far it really gets."""
        first, end = int(starts[0]), int(stops[-1])
        nodes = np.arange(first, max(end, first + lattice.degree + 2))
        if nodes.size > 2 * cells:
            nodes = np.union1d(self._extremes(first, end, cells), [*starts, *stops - 1])
        starts, stops = starts.repeat(stops.size), np.tile(stops, starts.size)
        rows = np.broadcast_to(nodes, (starts.size, nodes.size))
        candidates = lattice.candidates(
            ideals(self._goal, starts, stops, rows, lattice.degree, squares=False)
        )
        # The nodes tell which candidate of each fit is worth running on all codes.
        reached, _ = self._reach(lattice, candidates, starts[:, None], nodes[nodes < end])
        chosen = candidates[:, np.arange(starts.size), reached.argmax(axis=1)]
        reached, chosen[-1] = self._reach(lattice, chosen, starts, np.arange(first, end))
        row = reached.argmax()
        start, codes = int(starts[row]), np.arange(starts[row], reached[row])
        results = lattice.results(self._codes, chosen[:, row, None], codes - start)
        # A sum that is too wide ends the piece early.
        stop = codes[~self._corridor.holds(results, codes)].min(initial=reached[row])
        return _Piece(start, int(stop), chosen[:, row])

    def _extremes(self, first: int, end: int, count: int) -> Indices:
        """In each of so many cells, where the corridor comes closest to f from either side."""
        width = -(-(end - first) // count)
        cells = np.minimum(np.arange(first, end, width)[:, None] + np.arange(width), end - 1)
        rows, values = np.arange(len(cells)), self._codes.values[cells]
        low, high = (side[cells] - values for side in self._corridor)
        return np.append(cells[rows, low.argmax(axis=1)], cells[rows, high.argmin(axis=1)])

    def _reach(
        self, lattice: Lattice, coeffs: Integers, starts: Indices, nodes: Indices
    ) -> tuple[Indices, Integers]:
        """The first node at which no constant keeps a polynomial in the corridor, or their end.

        The second result is the constant that gets so far.
        """
        offsets, zeros = nodes - starts[..., None], lattice.zeros[-1]
        *_, total = sums([*coeffs[:-1, ..., None], 0 * offsets], offsets, lattice.shift)
        half, skipped = 1 << lattice.guard_bits >> 1, (offsets < 0) * _FAR
        low = (self._low[nodes] << lattice.guard_bits) - half - skipped
        high = (self._high[nodes] + 1 << lattice.guard_bits) - half - 1 + skipped
        least, most = (int(ends[-1]) for ends in lattice.ranges)
        lowest = np.maximum(-(np.minimum.accumulate(total - low, axis=-1) >> zeros), least)
        highest = np.minimum(np.minimum.accumulate(high - total, axis=-1) >> zeros, most)
        counts = (lowest <= highest).sum(axis=-1, keepdims=True)
        low, high = (np.take_along_axis(each, counts - 1, -1)[..., 0] for each in (lowest, highest))
        constants = (coeffs[-1] >> zeros).clip(low, high) << zeros
        return np.append(nodes, nodes[-1] + 1)[counts[..., 0]], constants
