"""Tables for the PACE unit, chosen by their error under its own arithmetic.

The unit rounds every Horner step to a short format, so the best real polynomial is only a start.
Around each piece, thousands of nearby representable polynomials are tried and the best join a
pool. The pool then covers the inputs at the least level it can, which gives new pieces to try.
"""

from dataclasses import dataclass, replace

import numpy as np

from pypace._definition import Definition
from pypace._dtypes import holder
from pypace._formats import Format
from pypace.fitting._density import subdivide
from pypace.fitting._problem import Pieces, Problem
from pypace.fitting._rounding import pruned, round_coeffs, set_tails
from pypace.fitting._task import Task
from pypace.fitting._types import Floats, Indices

_CELLS = 4096  # runs of inputs that stay in one piece
_SAMPLES_PER_CELL = 6  # where the inputs are too many to try
_SITE_BUDGET = 420  # intervals searched, over all rounds
_MAX_ROUNDS = 10
_CANDIDATES = 2000  # for each interval
_PROBES = np.sin(np.linspace(0, np.pi / 2, 24)) ** 2  # where candidates are screened
_SHORTLIST = 200
_KEPT = 24
_SECOND_PROBES = 160
_BLOCK_VALUES = 1 << 14
_MAX_SEARCHED_PIECES = 1024
_MAX_SEARCHED_DEGREE = 7


def unit_definition(
    task: Task, problem: Problem, ideal: Pieces, pieces: int, form: Format
) -> Definition:
    """A table of exactly `pieces` pieces that the unit can hold, starting from `ideal`."""
    zeros = np.zeros(ideal.low.size)
    coeffs = round_coeffs(pruned(ideal, zeros, form), zeros, form)
    set_tails(problem, coeffs, form)
    bounds = form.before(ideal.low[1:])  # ties go left, where the ideal pieces' go right
    if not (isinstance(task.partition, str) and task.partition == "optimal"):
        bounds = form.nearest(ideal.low[1:])
    if task.metric != "l2" and not task.continuous and pieces <= _MAX_SEARCHED_PIECES:
        movable = isinstance(task.partition, str) and task.partition == "optimal"
        coeffs, bounds = _Search(problem, form, bounds).run(coeffs, pieces if movable else None)

    # Spare pieces repeat the last one.
    spare = [bounds[-1] if bounds.size else float(form.down(task.low))]
    for _ in range(pieces - len(coeffs)):
        spare.append(min(float(-form.before(-spare[-1])), form.largest))
    coeffs = np.pad(coeffs, ((0, pieces - len(coeffs)), (0, 0)), mode="edge")
    points = np.concatenate([[-np.inf], bounds + 0.0, spare[1:], [np.inf]])

    # Only zero is below this eps, so every other input is computed.
    eps, at_zero = (form.least, 0.0 if task.reduction == "sqrt" else np.inf)
    if task.reduction is None:
        eps, at_zero = 0.0, 0.0
    stored = (array.astype(holder(form.name)) for array in (coeffs, points))
    return Definition(*stored, None, form.name, "extend", task.reduction, "pace", eps, at_zero)


@dataclass(frozen=True)
class _Site:
    """Polynomials that do well around an interval, and each one's error in each cell there."""

    first: int  # cell
    coeffs: Floats
    errors: Floats

    @property
    def stop(self) -> int:
        return self.first + int(self.errors.shape[1])


class _Search:
    """Pieces are ranges of cells here, and a partition is their `cuts`, from 0 to `cells`."""

    def __init__(self, problem: Problem, form: Format, bounds: Floats) -> None:
        self.problem, self.form, self.bounds = problem, form, bounds
        self.rng = np.random.default_rng(0)
        low, high = problem.target.low, problem.target.high
        points = np.concatenate([[low], bounds.clip(low, high), [high]])
        counts = np.full(bounds.size + 1, max(4, _CELLS // (bounds.size + 1)))
        breaks = form.before(problem.survey.breaks)
        cell_ends = np.union1d(form.down(subdivide(points, counts)), breaks)
        x = form.every_float(low, high)
        if x is None:
            x = form.nearest(subdivide(points, counts * _SAMPLES_PER_CELL))
            x = np.concatenate([x, cell_ends, -form.before(-cell_ends), problem.survey.landmarks])
            x = np.unique(form.nearest(x).clip(form.up(low), form.down(high)))
        self.x, self.y = x, problem.target(x)
        self.weights = np.ones(x.size)
        if problem.metric == "rel":
            self.weights = np.where(np.abs(self.y) < form.least_normal, 0, 1 / np.abs(self.y))
        # Each cell's first input, and then the count of inputs.
        self.starts = np.union1d(np.searchsorted(x, cell_ends, side="right"), [0, x.size])
        self.cells = self.starts.size - 1
        floor = np.abs(form.nearest(self.y) - self.y) * self.weights
        self.floor = np.maximum.reduceat(floor, self.starts[:-1])  # what no table can beat
        self.sites: list[_Site] = []
        self.tails: list[_Site | None] = []

    def run(self, coeffs: Floats, max_pieces: int | None) -> tuple[Floats, Floats]:
        """Better coefficients and bounds. Without `max_pieces`, the bounds stay."""
        inner = np.searchsorted(self.starts, np.searchsorted(self.x, self.bounds, side="right"))
        cuts = np.concatenate([[0], inner, [self.cells]])
        self.tails = [
            None if tail is None else self._site(coeffs[[row]], 0, self.cells)
            for row, tail in zip((0, -1), self.problem.tails, strict=True)
        ]
        free = self._free_pieces(cuts)
        self.sites = [self._site(coeffs[[i]], cuts[i], cuts[i + 1]) for i in free]
        if max_pieces is not None:
            cuts = np.unique(cuts)
        rounds = _SITE_BUDGET // (3 * cuts.size)
        for _ in range(int(np.clip(rounds, 1, _MAX_ROUNDS))):
            self._explore(cuts, variants=3 if rounds else 1, movable=max_pieces is not None)
            if max_pieces is not None:
                cuts = self._split_worst(self._least_cover(cuts, max_pieces), max_pieces)
        if max_pieces is not None:
            coeffs = np.zeros((cuts.size - 1, coeffs.shape[1]))
        for i in self._free_pieces(cuts):
            coeffs[i] = self._best(cuts[i], cuts[i + 1])[1]
        set_tails(self.problem, coeffs, self.form)
        return coeffs, self.bounds if max_pieces is None else self.x[self.starts[cuts[1:-1]] - 1]

    def _free_pieces(self, cuts: Indices) -> list[int]:
        """Those that have inputs and are not tails."""
        left, right = (tail is not None for tail in self.problem.tails)
        return [i for i in range(left, cuts.size - 1 - right) if cuts[i] < cuts[i + 1]]

    def _errors(self, coeffs: Floats, inputs: Indices | slice) -> Floats:
        """The weighted error (K, inputs) of each of K polynomials, as the unit evaluates it."""
        x, y, weights = self.x[inputs], self.y[inputs], self.weights[inputs]
        errors = np.empty((len(coeffs), x.size))
        step = max(1, _BLOCK_VALUES // x.size)
        for start in range(0, len(coeffs), step):
            block, value = coeffs[start : start + step], errors[start : start + step]
            value[:] = block[:, :1]
            for column in block.T[1:]:
                value *= x
                value += column[:, None]
                self.form.round_in_place(value)
                value[np.abs(value) > self.form.largest] = np.nan
            value -= y
            value *= weights
            np.fmin(np.abs(value), np.inf, out=value)
        return errors

    def _site(self, coeffs: Floats, first: int, stop: int) -> _Site:
        starts = self.starts[first : stop + 1]
        errors = self._errors(coeffs, slice(starts[0], starts[-1]))
        return _Site(first, coeffs, np.maximum.reduceat(errors, starts[:-1] - starts[0], axis=1))

    def _best(self, first: int, stop: int) -> tuple[float, Floats]:
        """The least error in the pool over these cells, and its polynomial."""
        best = None
        for site in self.sites:
            if site.first <= first and stop <= site.stop:
                errors = site.errors[:, first - site.first : stop - site.first].max(axis=1)
                if best is None or errors.min() < best[0]:
                    best = float(errors.min()), site.coeffs[errors.argmin()]
        assert best is not None
        return best

    def _explore(self, cuts: Indices, variants: int, movable: bool) -> None:
        """Search each piece, and intervals that reach a little further or less far."""
        intervals, levels = [], []
        for i in self._free_pieces(cuts):
            first, stop = cuts[i], cuts[i + 1]
            level = self._best(first, stop)[0]
            if level <= self.floor[first:stop].max() and not movable:
                continue
            shifts = self.rng.normal(0, 0.2 * movable, (variants, 2)) * (stop - first + 2)
            shifts[0] = 0
            moved = np.sort(np.rint(shifts + cuts[i : i + 2]), axis=1).astype(int)
            moved[:, 0] = moved[:, 0].clip(0, self.cells - 1)
            moved[:, 1] = moved[:, 1].clip(moved[:, 0] + 1, self.cells)
            intervals += list(moved)
            levels += [level] * variants
        if not intervals:
            return
        firsts, stops = np.transpose(intervals)
        low, high = self.x[self.starts[firsts]], self.x[self.starts[stops] - 1]
        high = np.minimum(np.nextafter(high, np.inf), self.problem.target.high)
        degrees = range(min(self.problem.degree, _MAX_SEARCHED_DEGREE) + 1)
        free = replace(self.problem, tails=(None, None))
        ideals = [replace(free, degree=degree).solve(low, high) for degree in degrees]
        for row, (first, stop) in enumerate(intervals):
            candidates = self._candidates(ideals, row, levels[row], first, stop)
            margin = (stop - first) // 3 + 1 if movable else 0
            window = max(0, first - margin), min(self.cells, stop + margin)
            self.sites.append(self._site(self._screen(candidates, first, stop), *window))

    def _candidates(
        self, ideals: list[Pieces], row: int, level: float, first: int, stop: int
    ) -> Floats:
        """Representable polynomials near the ideal one of each degree that could beat `level`."""
        inputs = slice(self.starts[first], self.starts[stop])
        floor = self.floor[first:stop].max()
        size = np.abs(self.y[inputs]).min() if self.problem.metric == "rel" else 1.0
        hopeful = [ideal for ideal in ideals[:-1] if ideal.errors[row] <= 1.5 * level] + ideals[-1:]
        count = _CANDIDATES // len(hopeful) // (1 + self.bounds.size // 64)
        found = []
        for ideal in hopeful:
            terms = ideal.coeffs.shape[1]
            spread = min(level, 4 * max(floor, ideal.errors[row])) * size
            scales = spread * self.rng.uniform(0, 0.7, (count + 1, 1)) ** 2
            scales[0] = 0
            jittered = ideal.coeffs[row] + scales * self.rng.normal(size=(count + 1, terms))
            low, high = (np.full(count + 1, end[row]) for end in (ideal.low, ideal.high))
            coeffs = round_coeffs(Pieces(low, high, jittered, low * 0), low * 0, self.form)
            found.append(np.pad(coeffs, ((0, 0), (self.problem.degree + 1 - terms, 0))))
        candidates = np.concatenate(found)
        keys = candidates.view(np.uint64) @ self.rng.integers(
            1, 2**63, candidates.shape[1], np.uint64
        )
        keys += (candidates.view(np.uint64) >> np.uint64(32)) @ self.rng.integers(
            1, 2**63, candidates.shape[1], np.uint64
        )
        return candidates[np.sort(np.unique(keys, return_index=True)[1])]

    def _screen(self, candidates: Floats, first: int, stop: int) -> Floats:
        """The few that do best on a handful of these cells' inputs, and then on some more."""
        begin, last = self.starts[first], self.starts[stop] - 1
        for fractions, keep in ((_PROBES, _SHORTLIST), (self.rng.random(_SECOND_PROBES), _KEPT)):
            at = self.x[begin] + (self.x[last] - self.x[begin]) * np.append(fractions, [0, 1])
            probes = np.unique(np.searchsorted(self.x, at).clip(begin, last))
            worst = self._errors(candidates, probes).max(axis=1)
            candidates = candidates[np.argsort(worst, kind="stable")[:keep]]
        return candidates

    def _least_cover(self, cuts: Indices, max_pieces: int) -> Indices:
        """Bisect on the level, below that of `cuts`."""
        left, right = self.tails
        errors = [self._best(cuts[i], cuts[i + 1])[0] for i in self._free_pieces(cuts)]
        errors += [] if left is None else [left.errors[0, : cuts[1]].max()]
        errors += [] if right is None else [right.errors[0, cuts[-2] :].max()]
        failed, met = float(self.floor.max()), min(max(errors), self.form.largest)
        for _ in range(24):
            if met <= failed * 1.002:
                break
            level = np.sqrt(max(failed, met / 1e3) * met)
            found = self._cover(level, max_pieces)
            if found is None:
                failed = level
            else:
                met, cuts = level, found
        return cuts

    def _cover(self, level: float, max_pieces: int) -> Indices | None:
        """The longest pieces from the left that stay within the level, unless they are too many."""
        left, right = self.tails
        cuts, end = [0], self.cells
        if right is not None:
            end -= int(_run_lengths(right.errors[:, ::-1], level)[0])
            max_pieces -= 1
        if left is not None:
            cuts.append(min(int(_run_lengths(left.errors, level)[0]), self.cells - 1))
        firsts, stops = np.transpose([(site.first, site.stop) for site in self.sites] or [(0, 0)])
        while (at := cuts[-1]) < end:
            reach = at
            for index in np.flatnonzero((firsts <= at) & (at < stops)):
                if (site := self.sites[index]).stop > reach:
                    run = _run_lengths(site.errors[:, at - site.first :], level).max()
                    reach = max(reach, at + int(run))
            if reach == at or len(cuts) > max_pieces:
                return None
            cuts.append(min(reach, end))
        found = np.array(cuts + [self.cells] * (right is not None))
        return found if np.diff(found).all() else None

    def _split_worst(self, cuts: Indices, max_pieces: int) -> Indices:
        """Spend spare pieces where the error is furthest above the format's own."""

        def excess(first: int, stop: int) -> float:
            return (self._best(first, stop)[0] - self.floor[first:stop].max()) * (stop > first + 1)

        excesses = {
            (cuts[i], cuts[i + 1]): excess(*cuts[i : i + 2]) for i in self._free_pieces(cuts)
        }
        while cuts.size <= max_pieces and max(excesses.values(), default=0) > 0:
            first, stop = max(excesses, key=excesses.__getitem__)
            middle, half = (first + stop) // 2, excesses.pop((first, stop)) / 2
            cuts = np.union1d(cuts, [middle])
            excesses[first, middle] = min(half, excess(first, middle))
            excesses[middle, stop] = min(half, excess(middle, stop))
        return cuts


def _run_lengths(errors: Floats, level: float) -> Indices:
    """How many cells each row stays within the level, from its start."""
    over = errors > level
    first = over.argmax(axis=1)
    return np.where(over[np.arange(first.size), first], first, errors.shape[1])
