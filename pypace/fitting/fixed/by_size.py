"""The least error for a number of pieces and a degree."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from pypace.fitting.fixed.cover import Cover
from pypace.fitting.fixed.lattice import Lattice
from pypace.fitting.fixed.narrowing import narrowed
from pypace.fitting.fixed.pieces import Fit, moved_cuts
from pypace.fitting.fixed.search import MANY_PIECES, NEGLIGIBLE, PRECISION, Search

_NO_LOSS = 1.01  # Dropping bits costs no accuracy while the error grows by less than this.
_FEW_CODES = 2048
_MOST_LEVELLED_PIECES = 512
_MOST_SHIFT_CHANGES = 2
_REACHES = (0.5, 0.5, 0.25, 0.1, 0.02)


class SearchBySize(Search):
    def least_error(self, pieces: int, degree: int) -> Fit:
        self.progress.stage = f"placing {pieces} pieces of degree {degree}"
        real = self.pieces(self.first_cuts(pieces, degree), degree)
        fit = real.finest()
        if capped := self.capped(fit):
            fit = min((real.rounded(lattice) for lattice in capped), key=self._error)
            for reach in _REACHES * (self.task.free_points and fit.pieces > 1):
                cuts = moved_cuts(self.codes, self.goal, fit, reach, self.squares)
                fit = min(fit, self.pieces(cuts, degree).rounded(fit.lattice), key=self._error)
        elif self.cap is not None:
            fit = fit._replace(
                lattice=replace(fit.lattice, bits=tuple(min(self.cap, n) for n in fit.lattice.bits))
            )
        return self._least_squares(fit) if self.squares else self._minimax(fit, pieces)

    def _least_squares(self, fit: Fit) -> Fit:
        real = self.pieces(fit.cuts, fit.lattice.degree)
        allowed = self._error(fit) * math.sqrt(_NO_LOSS)

        def attempt(lattice: Lattice, _: Fit) -> Fit | None:
            found = real.rounded(lattice)
            return found if self._error(found) <= allowed else None

        return narrowed(fit, attempt)

    def _minimax(self, fit: Fit, pieces: int) -> Fit:
        is_small = pieces <= MANY_PIECES or self.codes.size <= _FEW_CODES
        is_coarse = pieces <= _MOST_LEVELLED_PIECES and self._error(fit) > self._place
        if is_levelled := self.task.free_points and (is_small or is_coarse):
            fit = self._levelled(fit, pieces, fit.lattice)
            if self.cap is None:
                fit = self._with_better_shifts(fit, pieces)
        level, negligible = self._error(fit), NEGLIGIBLE * self._place
        if level > self._floor:
            level += min(max(level * (_NO_LOSS - 1), negligible / 2), 2 * negligible, level / 16)
        corridor = self.codes.corridor(self.goal, level)
        # A table that is as good as can be has room to move its cuts.
        has_room = is_levelled and level == self._floor
        cover = Cover(self.codes, corridor, self.progress) if has_room else None
        return self.narrowed_within(fit, corridor, cover)

    def _with_better_shifts(self, fit: Fit, pieces: int) -> Fit:
        """Levels a coarse fit again, if its pieces have moved to where other shifts suit them."""
        for _ in range(_MOST_SHIFT_CHANGES):
            if self._error(fit) <= self._place:
                break
            lattice = self.pieces(fit.cuts, fit.lattice.degree).finest().lattice
            if lattice == fit.lattice or (better := self._levelled(fit, pieces, lattice)) is fit:
                break
            fit = better
        return fit

    def _levelled(self, fit: Fit, pieces: int, lattice: Lattice) -> Fit:
        """Bisects for the least level at which so many pieces cover the codes."""
        codes, goal, floor, place = self.codes, self.goal, self._floor, self._place
        failed, level = floor * (1 - 1e-9), self._error(fit)
        trial, step = level if level == floor else max(0.99 * level, floor), 0.01
        while True:
            precision = min(PRECISION, 0.03 * place / (trial or 1))
            cover = Cover(codes, codes.corridor(goal, trial), self.progress)
            if found := cover(lattice, fit.cuts, pieces, precision):
                fit, level, step = found, self._error(found), min(4 * step, 0.5)
            else:
                failed = trial
            if level - failed <= max(min(0.004 * level, 0.2 * place), 1e-4 * level):
                return fit
            trial = max((level + failed) / 2, level * (1 - step))

    def _error(self, fit: Fit) -> float:
        return float(self.task.metric.total(fit.misses(self.codes, self.goal)))

    @cached_property
    def _floor(self) -> float:
        """The largest miss of the nearest results."""
        return float(self.goal.misses(self.codes.nearest).max())

    @cached_property
    def _place(self) -> float:
        """What a last place typically adds to a miss."""
        return float(np.median(self.goal.factors))
