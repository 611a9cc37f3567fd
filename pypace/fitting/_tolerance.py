"""Meet a tolerance: choose the dtype, the degree and the number of pieces."""

import enum
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pypace._spec.floats import Format
from pypace._spec.shapes import MAX_COEFFS, MAX_PIECES
from pypace.fitting._fitter import Fitted, Fitter
from pypace.fitting._problem import QUICK, Problem
from pypace.fitting._shape import Conflict
from pypace.fitting.partition.density import MANY_BREAKS, Density, map_level
from pypace.fitting.partition.greedy import fewest_points

# (degree, most pieces), quickest to evaluate first. Sixteen pieces fit a CPU's registers, and a
# GPU fetches four float32 coefficients at a time.
_PREFERENCES = (
    *((degree, 16) for degree in (1, 2, 3, 5, 7)),
    *((degree, 256) for degree in (3, 5, 7, 11)),
    (7, 2048),
)
_LAST_RESORTS = (15, 23, 31)
_MAX_UNIT_PIECES = 1024
_MAX_FIRST_PIECES = 1024
_MAX_EVENED_PIECES = 32
_MARGIN = 0.999  # Aiming below tol allows for peaks between the measured inputs.
_SEARCH_MARGIN = 0.9965  # This allows for peaks between the coarser nodes of a search.
_MAX_TRIALS = 24
_LEAST_WEIGHT = 1 / 64
"""The least weight on the error, as a share of the largest."""


class ToleranceNotMet(ValueError):
    """No table that the options allow meets the tolerance."""


class Shortfall(enum.Enum):
    """Why a tolerance was not met."""

    PIECES = "it takes more pieces than are allowed"
    ROUNDING = "rounding to {dtype} costs too much"
    NOISE = "more pieces do not help: f is noisy, or too rough there for these options"


def meet_tolerance(
    fitter: Fitter, tol: float, cap: int | None, degree: int | None, forms: list[Format]
) -> Fitted:
    """A table within `tol`, in the first of `forms` that allows one. Raises ValueError if none."""
    if fitter.weight:
        # Where the weight is zero, no number of pieces would meet the unweighted `tol`.
        fitter.weight = fitter.weight.floored(_LEAST_WEIGHT ** (1 + fitter.task.metric.squares))
        with suppress(ToleranceNotMet):
            return _meet(fitter, tol, cap, degree, forms)
        fitter.weight = None
    return _meet(fitter, tol, cap, degree, forms)


def _meet(
    fitter: Fitter, tol: float, cap: int | None, degree: int | None, forms: list[Format]
) -> Fitted:
    search = _Search(fitter, tol, cap, fewest=degree is not None)
    jump = (
        max(column.largest_jump() for column in fitter.columns) if fitter.shape.smooth >= 0 else 0
    )
    if tol < max(fitter.survey.noise, 1.2 * fitter.survey.doubt, jump / 2):
        usual_degree = max(3, fitter.task.min_degree) if degree is None else degree
        if (
            not search.record(fitter.fit(min(cap or 64, 64), usual_degree, forms[-1]))
            or tol < jump / 2
        ):
            raise search.refusal(Shortfall.NOISE)
    shortfall = Shortfall.PIECES
    for form in forms:
        for trial_degree in search.degrees() if degree is None else [degree]:
            if trial_degree < fitter.task.min_degree:
                continue
            if form is not forms[-1] and search.is_beyond(form, trial_degree):
                shortfall = Shortfall.ROUNDING
                break
            outcome = search.run(trial_degree, form)
            if isinstance(outcome, Fitted):
                return outcome
            shortfall = outcome
            if shortfall is not Shortfall.PIECES:
                break
        if shortfall is Shortfall.NOISE:
            break
    raise search.refusal(shortfall)


class _Search:
    """A search for a table within `tol`. It remembers its best attempt, for the error message."""

    def __init__(self, fitter: Fitter, tol: float, cap: int | None, fewest: bool) -> None:
        self.fitter, self.task = fitter, fitter.task
        self.tol, self.goal, self.cap, self.fewest = tol, tol * _MARGIN, cap, fewest
        self.best: Fitted | None = None
        self._densities: dict[int, Density] = {}

    def refusal(self, shortfall: Shortfall) -> ValueError:
        best = self.best
        assert best is not None
        dtype = best.definition.dtype
        return ToleranceNotMet(
            f"cannot meet tol={self.tol:g}: {shortfall.value.format(dtype=dtype)}. The best error "
            f"reached is {best.max_error:.3g}, at x = {best.where:.9g}, with {best.pieces} {dtype} "
            f"pieces of degree {best.definition.coeffs.shape[1] - 1}"
        )

    def degrees(self) -> Iterator[int]:
        """The degrees that are worth trying, the quickest to evaluate first."""
        if self.task.modes.arithmetic.is_hardware:  # Higher powers of x itself mostly add rounding.
            yield from (2, 3, 4)
        elif not isinstance(self.task.partition, str):
            yield from (*range(1, 12), *_LAST_RESORTS)
        else:
            tried = set()
            if self._breaks_dominate(1):  # Each break needs a piece, however high the degree.
                ends = np.union1d(self.fitter.survey.ends, self.fitter.survey.breaks)
                for degree in (1, 2, 3, 5, 7):
                    problem = self._problem(degree)
                    excess = problem.solve(ends[:-1], ends[1:], QUICK).errors / self._level(degree)
                    if np.ceil(excess ** (1 / problem.order)).mean() <= 2 or degree == 7:
                        tried.add(degree)
                        yield degree
            for degree, most in _PREFERENCES:
                if degree not in tried and self._estimate(degree) <= min(most, self.cap or most):
                    tried.add(degree)
                    yield degree
            yield from _LAST_RESORTS

    def is_beyond(self, form: Format, degree: int) -> bool:
        """Whether rounding alone must miss the goal. A few pieces may be exact, so are tried."""
        rounding = form.roundoff * self._problem(degree).scale
        return self.goal < rounding / 3 and self._estimate(degree) > 4

    def run(self, degree: int, form: Format) -> Fitted | Shortfall:
        task, shape = self.task, self.fitter.shape
        limit = min(
            self.cap or MAX_PIECES, MAX_COEFFS // ((degree + 1) * self.fitter.source.columns)
        )
        if not isinstance(task.partition, str):
            fitted = self.fitter.fit(limit, degree, form)
            return fitted if self.record(fitted) else self._blame(fitted) or Shortfall.PIECES
        if task.modes.arithmetic.is_hardware:
            return self._double_pieces(degree, form, self.cap or _MAX_UNIT_PIECES)
        independent = not (
            shape.smooth >= 0
            or shape.direction
            or shape.pins
            or task.metric.squares
            or self.fitter.weight
            or self.fitter.jumps_at_end
        )
        outcome = None
        if task.free_points and independent:
            outcome = self._cover_greedily(degree, form, limit)
        return outcome or self._search_pieces(degree, form, limit)

    def _problem(self, degree: int) -> Problem:
        return replace(self.fitter.problem(degree), metric=self.task.reported, weight=None)

    def _breaks_dominate(self, degree: int) -> bool:
        """Whether f has many breaks, and most of them need a point."""
        return MANY_BREAKS < self.fitter.survey.breaks.size < 2 * self._estimate(degree)

    def _level(self, degree: int) -> float:
        """The error to aim for: the goal, unless that is below float64's rounding."""
        return max(self.goal, self._problem(degree).rounding / 2)

    def _estimate(self, degree: int) -> int:
        """Roughly how many optimal pieces reach the goal."""
        problem, level = self._problem(degree), self._level(degree)
        if degree not in self._densities:
            self._densities[degree] = map_level(problem, level)
        pieces = self._densities[degree].masses[-1] / max(level, 1e-300) ** (1 / problem.order)
        return max(math.ceil(min(pieces, 1e9)), self.task.min_pieces(degree))

    def record(self, fitted: Fitted) -> bool:
        """Remember the best table so far, and say whether this one meets the goal."""
        if self.best is None or fitted.max_error < self.best.max_error:
            self.best = fitted
        return fitted.max_error <= self.goal

    def _blame(self, fitted: Fitted) -> Shortfall | None:
        """ROUNDING if the pieces are already so good that better ones would change nothing."""
        problem = self._problem(0)
        if fitted.ideal_error < max(self.goal / 12, fitted.max_error / 50, 2 * problem.rounding):
            return Shortfall.ROUNDING
        return None

    def _cover_greedily(self, degree: int, form: Format, limit: int) -> Fitted | Shortfall | None:
        """The table with the fewest pieces. It takes more than one pass if rounding adds error."""
        problem = self._problem(degree)
        level = (self.goal - self.fitter.survey.doubt) * _SEARCH_MARGIN
        estimate = self._estimate(degree)
        if estimate > 1.1 * limit or level < 4 * problem.noise:
            return None
        self.fitter.progress.stage = f"covering the domain with degree {degree}"
        for _ in range(8):
            points = fewest_points(problem, self._densities[degree], level, limit)
            if points is None or points.size <= self.task.min_pieces(degree):
                return None
            fitted = self.fitter.fit_on(points, degree, form, limit)
            if fitted.pieces <= _MAX_EVENED_PIECES:  # Share out the last piece's slack.
                evened = self.fitter.fit(fitted.pieces, degree, form)
                fitted = evened if evened.max_error < fitted.max_error else fitted
            if self.record(fitted):
                return fitted
            if shortfall := self._blame(fitted):
                return shortfall
            excess = fitted.max_error - self.goal
            level = max(min(level, fitted.ideal_error) - 1.3 * excess - level / 300, level / 16)
        return None

    def _search_pieces(self, degree: int, form: Format, limit: int) -> Fitted | Shortfall:
        """Grow the count until the goal is met, then narrow it down."""
        order = self._problem(degree).order
        in_same_terms = not (self.task.metric.squares or self.fitter.weight or form.bits < 53)
        room = in_same_terms * (self.goal - self.fitter.survey.doubt) * _SEARCH_MARGIN
        pieces = min(self._estimate(degree), limit, _MAX_FIRST_PIECES)
        failed, met, previous = self.task.min_pieces(degree) - 1, None, None
        if self.task.free_points and self._breaks_dominate(degree):
            # Without a point at every break, each trial would take a long search.
            failed = min(self.fitter.survey.breaks.size + self.fitter.jumps_at_end, limit - 1)
            pieces = failed + 1
        for trial in range(_MAX_TRIALS):
            try:
                fitted = self.fitter.fit(pieces, degree, form, enough=room)
            except Conflict:
                if met is not None:
                    return met
                if pieces >= min(limit, _MAX_FIRST_PIECES) or trial == _MAX_TRIALS - 1:
                    raise
                failed, pieces = pieces, min(pieces + 1 + pieces // 4, limit)
                continue
            left_for_pieces = max(self.goal - fitted.max_error + fitted.ideal_error, self.goal / 16)
            wanted = pieces * min(fitted.ideal_error / left_for_pieces, 1e300) ** (1 / order)
            if self.record(fitted):
                met = fitted
            else:
                failed = pieces
            if met is not None:
                close = 0.004 if self.fewest else 0.1
                if met.pieces - failed <= max(1, close * met.pieces):
                    return met
                step = max(1, int(close * met.pieces), (met.pieces - failed) // 64)
                pieces = max(min(math.ceil(wanted), met.pieces - step), failed + max(1, step // 2))
                continue
            if shortfall := self._blame(fitted) or self._give_up(previous, fitted, pieces, limit):
                return shortfall
            if pieces == limit or (wanted > 1.5 * limit and pieces >= 256):
                return Shortfall.PIECES
            slow = previous is not None and fitted.max_error > 1.5 * self.goal
            growth = max(wanted / pieces * 1.002, 4 if slow else 1.003)
            previous, pieces = fitted, min(math.ceil(pieces * min(growth, 8)), limit)
        return met or Shortfall.PIECES

    def _give_up(
        self, previous: Fitted | None, fitted: Fitted, pieces: int, limit: int
    ) -> Shortfall | None:
        """Stop once the error falls too slowly, given enough pieces to resolve f."""
        if previous is None or pieces < max(_MAX_FIRST_PIECES, self.fitter.survey.landmarks.size):
            return None
        growth = pieces / previous.pieces
        rate = math.log(previous.max_error / fitted.max_error) / math.log(max(growth, 1.001))
        if growth < 2 or fitted.max_error * (pieces / limit) ** max(rate, 0) <= self.goal:
            return None
        return Shortfall.NOISE

    def _double_pieces(self, degree: int, form: Format, limit: int) -> Fitted | Shortfall:
        pieces = max(
            1 << max(self._estimate(degree).bit_length() - 1, 0), self.task.min_pieces(degree)
        )
        pieces, last_error = min(pieces, limit), np.inf
        while not self.record(fitted := self.fitter.fit(pieces, degree, form)):
            if self._blame(fitted) and (fitted.max_error > min(0.9 * last_error, 30 * self.goal)):
                return Shortfall.ROUNDING
            if pieces == limit:
                return Shortfall.PIECES
            pieces, last_error = 2 * pieces, fitted.max_error
        return fitted
