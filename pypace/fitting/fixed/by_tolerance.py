"""The fewest pieces that meet a tolerance."""

from __future__ import annotations

import math

import numpy as np

from pypace.fitting.fixed.codes import Codes, Corridor
from pypace.fitting.fixed.cover import Cover
from pypace.fitting.fixed.pieces import Fit, Pieces
from pypace.fitting.fixed.search import PRECISION, Search

MAX_DEGREE = 7
_DEGREE_FOR_TOL = 2


class SearchByTolerance(Search):
    def fewest_pieces(self, tol: float, most: int | None, degree: int | None) -> Fit:
        codes = self.codes
        _require_reachable(codes, tol)
        corridor = codes.corridor(codes.reported(), tol)
        cover = Cover(codes, corridor, self.progress) if self.task.free_points else None
        # The degree is raised only for a cap on the pieces.
        for tried in range(_DEGREE_FOR_TOL, MAX_DEGREE + 1) if degree is None else [degree]:
            self.progress.stage = f"meeting the tolerance with degree {tried}"
            fit = self._within(corridor, cover, tried, most or 2 * codes.size, None)
            if fit is not None:
                break
        else:
            degrees = f"degree {degree}" if degree is not None else f"any degree up to {tried}"
            raise ValueError(
                f"cannot meet tol={tol:g} with {most} pieces of {degrees}; allow more, or a "
                "larger tol"
            )
        if self.capped(fit):
            capped = self._within(corridor, cover, tried, most or 2 * codes.size, fit)
            if capped is None:
                needed = max(self.narrowed_within(fit, corridor, cover).lattice.bits)
                raise ValueError(
                    f"cannot meet tol={tol:g} with coeff_bits={self.cap}; {needed} would do"
                )
            fit = capped
        return self.narrowed_within(fit, corridor, cover)

    def _within(
        self, corridor: Corridor, cover: Cover | None, degree: int, most: int, free: Fit | None
    ) -> Fit | None:
        """The fewest pieces that stay in a corridor. With a `free` fit, they keep to the cap."""
        if cover is not None and free is None:
            guide = self._halved(corridor, degree)
            return cover(guide.finest().lattice, guide.cuts, most, PRECISION / 10)
        if cover is not None and free is not None:
            best = None
            for lattice in self.capped(free):
                if found := cover(lattice, free.cuts, most, PRECISION):
                    best, most = found, found.pieces - 1
            return best
        counts = [most]
        if isinstance(self.task.partition, str):
            counts = [1 << power for power in range(min(most, 2 * self.codes.size).bit_length())]
            counts += [most] * (counts[-1] < most < self.codes.size)
        for count in counts:
            real = self.pieces(self.first_cuts(count, degree), degree, corridor)
            fit = real.best(real.finest().lattice, corridor)
            if fit and free and (capped := self.capped(fit)):
                fit = next(filter(None, (real.best(each, corridor) for each in capped)), None)
            if fit:
                return fit
        return None

    def _halved(self, corridor: Corridor, degree: int) -> Pieces:
        """Real pieces that stay in a corridor, from halving those that do not."""
        cuts = np.array([0, self.codes.size])
        while (failed := (real := self.pieces(cuts, degree, corridor)).ideal.errors > 1).any():
            cuts = np.union1d(cuts, (cuts[:-1] + cuts[1:])[failed] // 2)
        return real


def _require_reachable(codes: Codes, tol: float) -> None:
    errors, y = codes.reported().misses(codes.nearest), codes.y
    if not codes.task.reported.relative and tol < y.place / 2:
        raise ValueError(
            f"tol={tol:g} is below half a last place of y={y}; tol={y.place / 2} would do, or "
            f"{math.ceil(-math.log2(tol)) - 1} fraction bits"
        )
    if errors.max() > tol:
        raise ValueError(
            f"cannot meet tol={tol:g}: the nearest result in y={y} is off by more at "
            f"x = {codes.inputs[errors.argmax()]:.7g}; tol={errors.max()} would do"
        )
