"""The least error for a size or the fewest pieces for a tolerance, and then the fewest bits."""

from __future__ import annotations

import math
from contextlib import closing
from typing import Any

import numpy as np

from pypace._spec.arguments import checked_count, dtype_name
from pypace._spec.arithmetics import FIXED
from pypace._spec.circuit import Circuit
from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.fixed import Datapath, Fixed
from pypace._spec.modes import Modes
from pypace._table import Table
from pypace.fitting._metrics import ABSOLUTE, LEAST_SQUARES
from pypace.fitting._progress import Progress
from pypace.fitting._shape import Shape
from pypace.fitting._types import Indices
from pypace.fitting.fixed.codes import Codes, Corridor, codes_for
from pypace.fitting.fixed.cover import Cover
from pypace.fitting.fixed.lattice import Lattice
from pypace.fitting.fixed.narrowing import narrowed
from pypace.fitting.fixed.pieces import Fit, Pieces, moved_cuts
from pypace.fitting.samples._cuts import even_cells
from pypace.fitting.samples._samples import Samples
from pypace.fitting.samples._search import Search as RealSearch

_MAX_DEGREE = 7
_DEGREE_FOR_TOL = 2
_NO_LOSS = 1.01  # Dropping bits costs no accuracy while the error grows by less than this.
_NEGLIGIBLE = 1 / 16  # in last places
_MOST_LEVELLED_PIECES = 64  # With more, the real pieces' cuts are good enough.
_FEW_CODES = 2048
_COVERED_PIECES = 500  # Dropping bits may make covers of so many pieces in all, or 20 small ones.
_PRECISION = 1e-3  # Of a piece's end, as a share of its length.
_REACHES = (0.5, 0.5, 0.25, 0.1, 0.02)


def fit_fixed(
    f: Any,
    domain: Any,
    fixed: Fixed,
    pieces: int | None,
    degree: int | None,
    tol: float | None,
    dtype: Any,
    **options: Any,
) -> Table:
    """`fit` in a fixed-point arithmetic. `options` are those of `describe_task`."""
    if dtype is not None and dtype_name(dtype) != "float32":
        raise ValueError(f"dtype is {dtype_name(dtype)}, but a fixed-point table has its formats")
    degree = None if degree is None else checked_count(degree, "degree", 0, _MAX_DEGREE)
    with closing(Progress()) as progress, np.errstate(all="ignore"):
        codes = codes_for(f, domain, fixed, progress, **options)
        search = _Search(codes, fixed.coeff_bits, progress)
        size: Any = codes.task.sized(pieces, degree, tol)
        fit = search.least_error(*size) if tol is None else search.fewest_pieces(tol, *size)
    return _table(codes, fit)


def _table(codes: Codes, fit: Fit) -> Table:
    """The table, with the error that libpace gives it."""
    lattice, task = fit.lattice, codes.task
    path = Datapath(*codes.x, *codes.y, lattice.guard_bits, lattice.shift, codes.least, codes.most)
    circuit = Circuit(path, codes.first + fit.cuts[:-1], codes.first + codes.size - 1, fit.coeffs)
    reduction = task.modes.reduction
    modes = Modes("extend" if reduction else "clamp", reduction, FIXED, fixed=path)
    definition = Definition(*circuit.numbers(), "float32", modes)
    results = evaluate_in_dtype(definition, codes.inputs).astype(np.float64) / codes.y.place
    for index in codes.exact[results[codes.exact] != codes.nearest[codes.exact]]:
        raise ValueError(
            f"the table cannot be exact at x = {codes.inputs[index]}; allow more pieces, a higher "
            "degree or more coeff_bits"
        )
    max_error = float(codes.errors(results).max())
    return Table.from_definition(definition, task.metric.name, max_error, codes.curve())


class _Search:
    def __init__(self, codes: Codes, cap: int | None, progress: Progress) -> None:
        self._codes, self._cap, self._progress = codes, cap, progress
        self._goal, self._task = codes.goal(), codes.task
        self._squares, (targets, factors) = codes.task.metric.squares, self._goal
        # The largest miss of the nearest results, and what a last place typically adds to a miss.
        self._floor = float((np.abs(codes.nearest - targets) * factors).max())
        self._place = float(np.median(factors))

    def least_error(self, pieces: int, degree: int) -> Fit:
        self._progress.stage = f"placing {pieces} pieces of degree {degree}"
        real = self._pieces(self._first_cuts(pieces, degree), degree)
        fit = self._rounded(real, real.finest_lattice())
        if capped := self._capped(fit):
            fit = min((self._rounded(real, lattice) for lattice in capped), key=self._error)
            for reach in _REACHES * (self._task.free_points and fit.pieces > 1):
                cuts = moved_cuts(self._codes, self._goal, fit, reach, self._squares)
                moved = self._rounded(self._pieces(cuts, degree), fit.lattice)
                fit = min(fit, moved, key=self._error)
        if self._squares:
            real, allowed = self._pieces(fit.cuts, degree), self._error(fit) * math.sqrt(_NO_LOSS)

            def attempt(lattice: Lattice, _: Fit) -> Fit | None:
                found = self._rounded(real, lattice)
                return found if self._error(found) <= allowed else None

            return narrowed(fit, attempt)
        is_small = pieces <= _MOST_LEVELLED_PIECES or self._codes.size <= _FEW_CODES
        if is_levelled := self._task.free_points and is_small:
            fit = self._levelled(fit, pieces)
        level, negligible = self._error(fit), _NEGLIGIBLE * self._place
        if level > self._floor:
            level += min(max(level * (_NO_LOSS - 1), negligible / 2), 2 * negligible, level / 16)
        corridor = self._codes.corridor(self._goal, level)
        # A table that is as good as can be has room to move its cuts.
        has_room = is_levelled and level == self._floor
        cover = Cover(self._codes, corridor, self._progress) if has_room else None
        return self._narrowed_within(fit, corridor, cover)

    def fewest_pieces(self, tol: float, most: int | None, degree: int | None) -> Fit:
        codes = self._codes
        _require_reachable(codes, tol)
        corridor = codes.corridor(codes.reported(), tol)
        cover = Cover(codes, corridor, self._progress) if self._task.free_points else None
        # The degree is raised only for a cap on the pieces.
        for tried in range(_DEGREE_FOR_TOL, _MAX_DEGREE + 1) if degree is None else [degree]:
            self._progress.stage = f"meeting the tolerance with degree {tried}"
            fit = self._within(corridor, cover, tried, most or codes.size, None)
            if fit is not None:
                break
        else:
            degrees = f"degree {degree}" if degree is not None else f"any degree up to {tried}"
            raise ValueError(
                f"cannot meet tol={tol:g} with {most} pieces of {degrees}; allow more, or a "
                "larger tol"
            )
        if self._capped(fit):
            capped = self._within(corridor, cover, tried, most or codes.size, fit)
            if capped is None:
                needed = max(self._narrowed_within(fit, corridor, cover).lattice.bits)
                raise ValueError(
                    f"cannot meet tol={tol:g} with coeff_bits={self._cap}; {needed} would do"
                )
            fit = capped
        return self._narrowed_within(fit, corridor, cover)

    def _within(
        self, corridor: Corridor, cover: Cover | None, degree: int, most: int, free: Fit | None
    ) -> Fit | None:
        """The fewest pieces that stay in a corridor. With a `free` fit, they keep to the cap."""
        if cover is not None and free is None:
            guide = self._halved(corridor, degree)
            return cover(guide.finest_lattice(), guide.cuts, most, _PRECISION / 10)
        if cover is not None and free is not None:
            best = None
            for lattice in self._capped(free):
                best = (
                    cover(lattice, free.cuts, best.pieces - 1 if best else most, _PRECISION) or best
                )
            return best
        counts = [most]
        if isinstance(self._task.partition, str):
            counts = [1 << power for power in range(min(most, 2 * self._codes.size).bit_length())]
            counts += [most] * (counts[-1] < most < self._codes.size)
        for count in counts:
            real = self._pieces(self._first_cuts(count, degree), degree, corridor)
            fit = real.best(real.finest_lattice(), corridor)
            if fit and free and (capped := self._capped(fit)):
                fit = next(filter(None, (real.best(each, corridor) for each in capped)), None)
            if fit:
                return fit
        return None

    def _halved(self, corridor: Corridor, degree: int) -> Pieces:
        """Real pieces that stay in a corridor, from halving those that do not."""
        cuts = np.array([0, self._codes.size])
        while (failed := (real := self._pieces(cuts, degree, corridor)).ideal.errors > 1).any():
            cuts = np.union1d(cuts, (cuts[:-1] + cuts[1:])[failed] // 2)
        return real

    def _levelled(self, fit: Fit, pieces: int) -> Fit:
        """Bisects for the least level at which so many pieces cover the codes."""
        codes, goal, floor, place = self._codes, self._goal, self._floor, self._place
        failed, level = floor * (1 - 1e-9), self._error(fit)
        trial, step = level if level == floor else max(0.99 * level, floor), 0.01
        while True:
            precision = min(_PRECISION, 0.03 * place / (trial or 1))
            cover = Cover(codes, codes.corridor(goal, trial), self._progress)
            if found := cover(fit.lattice, fit.cuts, pieces, precision):
                fit, level, step = found, self._error(found), min(4 * step, 0.5)
            else:
                failed = trial
            if level - failed <= max(min(0.004 * level, 0.2 * place), 1e-4 * level):
                return fit
            trial = max((level + failed) / 2, level * (1 - step))

    def _narrowed_within(self, fit: Fit, corridor: Corridor, cover: Cover | None) -> Fit:
        """With the fewest bits that stay in a corridor, and the least error that those allow."""
        self._progress.stage = "narrowing the coefficients"
        degree, budget = fit.lattice.degree, _COVERED_PIECES
        real = self._pieces(fit.cuts, degree, corridor)

        def attempt(lattice: Lattice, latest: Fit) -> Fit | None:
            nonlocal real, budget
            if real.cuts is not latest.cuts:
                real = self._pieces(latest.cuts, degree, corridor)
            found = real.best(lattice, corridor)
            if found or cover is None or (budget := budget - max(latest.pieces, 25)) < 0:
                return found
            return cover(lattice, latest.cuts, latest.pieces, 0.15 / latest.pieces)

        fit = narrowed(fit, attempt)
        return self._pieces(fit.cuts, degree).best(fit.lattice, corridor, fit.coeffs) or fit

    def _first_cuts(self, pieces: int, degree: int) -> Indices:
        codes, partition = self._codes, self._task.partition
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
        codes = self._codes
        (targets, factors), x = codes.goal(pinned=False), np.arange(codes.size, dtype=np.float64)
        samples = Samples(x, targets[None] / codes.y.most, factors ** (1 + self._squares))
        if pieces > _MOST_LEVELLED_PIECES:
            cuts = even_cells(samples, pieces, degree)
            if self._pieces(cuts, degree).ideal.errors.max() < _NEGLIGIBLE * factors.min():
                return cuts
        search = RealSearch(samples, degree, Shape(), LEAST_SQUARES if self._squares else ABSOLUTE)
        points = search.best_points(x[[0, -1]], pieces, thorough=False, tame=False)
        return np.union1d(np.ceil(points[:-1]), codes.size).astype(np.intp)

    def _pieces(self, cuts: Indices, degree: int, corridor: Corridor | None = None) -> Pieces:
        """Those for the metric, or else for the middle of a corridor."""
        if corridor is None:
            return Pieces(self._codes, self._goal, cuts, degree, self._squares)
        return Pieces(self._codes, corridor.goal, cuts, degree, squares=False)

    def _rounded(self, real: Pieces, lattice: Lattice) -> Fit:
        fit = real.best(lattice)
        assert fit is not None
        return fit

    def _capped(self, fit: Fit) -> list[Lattice]:
        """The lattices to try for `coeff_bits`, or none if the fit keeps to it."""
        return [] if self._cap is None else fit.lattice.capped(self._cap, fit.coeffs)

    def _error(self, fit: Fit) -> float:
        return float(self._task.metric.total(fit.misses(self._codes, self._goal)))


def _require_reachable(codes: Codes, tol: float) -> None:
    errors, y = codes.errors(codes.nearest), codes.y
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
