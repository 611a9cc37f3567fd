"""The polynomials found so far, and the best partition that they allow.

Pieces are ranges of cells here, and a partition is its `cuts`, from 0 to the count of cells.
"""

from typing import NamedTuple

import numpy as np

from pypace.fitting._types import Floats, Indices
from pypace.fitting.hardware.inputs import Inputs


class _Group(NamedTuple):
    """Polynomials (K, D+1), and their errors (K, cells) in the cells from `first` on."""

    first: int
    coeffs: Floats
    errors: Floats


class Pool:
    """Groups of representable polynomials, each with its errors over a window of cells."""

    def __init__(self, inputs: Inputs, left_tail: Floats | None, right_tail: Floats | None) -> None:
        self._inputs = inputs
        self._left, self._right = (
            None if tail is None else inputs.cell_errors(tail[None], 0, inputs.cells)
            for tail in (left_tail, right_tail)
        )
        self._groups: list[_Group] = []
        self._windows = np.empty((0, 2), dtype=np.intp)

    def add(self, groups: list[Floats], windows: Indices) -> None:
        """Each group of polynomials can serve the cells of its window (first, stop)."""
        for coeffs, (first, stop) in zip(groups, windows, strict=True):
            self._groups.append(
                _Group(first, coeffs, self._inputs.cell_errors(coeffs, first, stop))
            )
        self._windows = np.concatenate([self._windows, windows])

    def free_pieces(self, cuts: Indices) -> Indices:
        """The pieces that have inputs and are not tails."""
        inner = np.arange(self._left is not None, cuts.size - 1 - (self._right is not None))
        return np.asarray(inner[cuts[inner] < cuts[inner + 1]])

    def best(self, first: int, stop: int) -> tuple[float, Floats]:
        """The least error over these cells, and the polynomial that has it."""
        found = []
        for group in self._serving(first, stop):
            errors = self._inputs.metric.total(
                group.errors[:, first - group.first : stop - group.first]
            )
            found.append((float(errors.min()), group.coeffs[errors.argmin()]))
        return min(found, key=lambda pair: pair[0])

    def level(self, cuts: Indices) -> float:
        total = self._inputs.metric.total
        errors = [self.best(*cuts[i : i + 2])[0] for i in self.free_pieces(cuts)]
        errors += [] if self._left is None else [float(total(self._left[0, : cuts[1]]))]
        errors += [] if self._right is None else [float(total(self._right[0, cuts[-2] :]))]
        return float(total(np.array(errors)))

    def improve(self, cuts: Indices, max_pieces: int) -> Indices:
        """A partition that is no worse than `cuts`, and that puts spare pieces to use."""
        better = (
            self._slide(cuts) if self._inputs.metric.squares else self._bisect(cuts, max_pieces)
        )
        return self._split_worst(better, max_pieces)

    def _slide(self, cuts: Indices) -> Indices:
        """Move each cut in turn to where its two pieces have the least sum of squares."""
        cuts, last = cuts.copy(), cuts.size - 2
        for i in range(1, last + 1):
            first, stop = cuts[i - 1], cuts[i + 1]
            left = self._running_squares(first, stop, self._left if i == 1 else None, 1)
            right = self._running_squares(first, stop, self._right if i == last else None, -1)
            totals = left[:-1] + right[-2::-1]
            cuts[i] = first + 1 + totals.argmin() if np.isfinite(totals.min()) else cuts[i]
        return cuts

    def _running_squares(self, first: int, stop: int, tail: Floats | None, step: int) -> Floats:
        """The least sum of squares over ever more of these cells, from the left or (-1) right."""
        end, least = first if step > 0 else stop - 1, np.full(stop - first, np.inf)
        for group in self._serving(end, end + 1) if tail is None else [_Group(0, tail, tail)]:
            errors = group.errors[:, end - group.first :: step][:, : stop - first]
            sums = np.cumsum(errors * errors, axis=1).min(axis=0)
            least[: sums.size] = np.minimum(least[: sums.size], sums)
        return least

    def _bisect(self, cuts: Indices, max_pieces: int) -> Indices:
        """Search for the least level at which `max_pieces` pieces cover the cells."""
        failed = float(self._inputs.floor.max())
        met = min(self.level(cuts), self._inputs.form.largest)
        for _ in range(24):
            if met <= failed * 1.003:
                break
            level = np.sqrt(max(failed, met / 4) * met)
            if (found := self._cover(level, max_pieces)) is None:
                failed = level
            else:
                met, cuts = level, found
        return cuts

    def _serving(self, first: int, stop: int) -> list[_Group]:
        serves = (self._windows[:, 0] <= first) & (stop <= self._windows[:, 1])
        return [self._groups[index] for index in np.flatnonzero(serves)]

    def _cover(self, level: float, max_pieces: int) -> Indices | None:
        """The longest pieces from the left that stay within the level, unless they are too many."""
        cells = self._inputs.cells
        cuts, end = [0], cells
        if self._right is not None:
            end -= _longest_run(self._right[:, ::-1], level)
            max_pieces -= 1
        if self._left is not None:
            cuts.append(min(_longest_run(self._left, level), cells - 1))
        while (at := cuts[-1]) < end:
            groups = self._serving(at, at + 1)
            run = max((_longest_run(s.errors[:, at - s.first :], level) for s in groups), default=0)
            if run == 0 or len(cuts) > max_pieces:
                return None
            cuts.append(min(at + run, end))
        found = np.array(cuts + [cells] * (self._right is not None))
        return found if np.diff(found).all() else None

    def _split_worst(self, cuts: Indices, max_pieces: int) -> Indices:
        """Spend spare pieces where the error is furthest above the format's own."""

        def excess(first: int, stop: int) -> float:
            above = self.best(first, stop)[0] - float(
                self._inputs.metric.total(self._inputs.floor[first:stop])
            )
            return above if stop > first + 1 else 0.0

        if cuts.size > max_pieces:
            return cuts
        excesses = {
            tuple(cuts[i : i + 2]): excess(*cuts[i : i + 2]) for i in self.free_pieces(cuts)
        }
        while cuts.size <= max_pieces and max(excesses.values(), default=0) > 0:
            first, stop = max(excesses, key=excesses.__getitem__)
            middle, half = (first + stop) // 2, excesses.pop((first, stop)) / 2
            cuts = np.union1d(cuts, [middle])
            for part in ((first, middle), (middle, stop)):
                excesses[part] = min(half, excess(*part))
        return cuts


def _longest_run(errors: Floats, level: float) -> int:
    """The most cells that any row stays within the level for, from its start."""
    over = errors > level
    return int(over.argmax(axis=1).max() if over.any(axis=1).all() else errors.shape[1])
