"""One function, surveyed once, and tables for it at any number of pieces, degree and dtype."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pypace._io.plot import Curve, plot_inputs
from pypace._spec.definition import Definition
from pypace._spec.floats import FORMATS, Format
from pypace.fitting._constraints import find_direction, find_pins
from pypace.fitting._measure import Gauge, Measurement
from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import FINAL, SEARCH, Problem
from pypace.fitting._progress import Progress
from pypace.fitting._rounding import round_points
from pypace.fitting._shape import Conflict
from pypace.fitting._storing import input_formats, wide_definition
from pypace.fitting._task import Task
from pypace.fitting._types import EPSILON, Floats
from pypace.fitting.hardware import unit_definition
from pypace.fitting.partition.choose import optimal_points, uniform_points
from pypace.fitting.survey.explore import Explorer
from pypace.fitting.survey.panels import RESOLVED
from pypace.fitting.survey.sampler import Sampler
from pypace.fitting.survey.weight import sample_weight

_MAX_USEFUL_DEGREE = 40  # powers of x lose more to rounding beyond this than they gain
_MAX_FINE_PIECES = 2048
_MAX_ROUNDINGS = 1024  # an error beyond this many is due to overflow or underflow
_MAX_SURVEYS = 4
_FINAL_CHECKS = 8192


class _Overlooked(Exception):
    """A check has found a feature of f that the survey lacks, at the points in its argument."""


@dataclass(frozen=True)
class Fitted:
    definition: Definition
    max_error: float
    where: float  # the input that has that error
    ideal_error: float  # before any rounding

    @property
    def pieces(self) -> int:
        return int(self.definition.coeffs.shape[0])


class Fitter:
    """`form` and `tol` are those that the user gave, if any."""

    def __init__(
        self, task: Task, progress: Progress, form: Format | None, tol: float | None
    ) -> None:
        self.task, self.progress, self._tol = task, progress, tol
        domain = task.low, task.high
        self.weight = task.weight and sample_weight(
            Sampler(task.weight, "weight", domain, progress)
        )
        self.sampler = Sampler(task.function, "f", domain, progress, task.max_calls)
        self.sampler.take_limits()
        self.shape = replace(task.shape, pins=find_pins(task, self.sampler, form))
        zeros = [pin for pin in self.shape.pins if pin.zeros]
        enough = tol / 20 if tol and task.max_calls else 0.0
        self._explorer = Explorer(self.sampler, task.metric.relative, zeros, enough, task.is_named)
        self._surveys_left = _MAX_SURVEYS
        self._take_survey()

    def _take_survey(self) -> None:
        self.survey = survey = self._explorer.survey()
        self._surveys_left -= 1
        if self.task.max_calls and self._tol and survey.doubt > self._tol / 2:
            raise self.sampler.too_few_calls(
                f" to tol={self._tol:g}: it is known only to {survey.doubt:.2g}"
            )
        if self.weight:
            self.survey = replace(
                survey, landmarks=np.union1d(survey.landmarks, self.weight.landmarks())
            )
        self._blur = max(
            survey.blur, 2 * EPSILON * (1 if self.task.metric.relative else survey.largest)
        )
        if self.task.monotone:
            self.shape = replace(
                self.shape, direction=find_direction(survey, self.task.metric.relative)
            )
        # A jump at the very end needs a piece of its own, unless the next period begins there.
        self.jumps_at_end = (
            survey.high in survey.breaks[-1:] and self.task.modes.outside != "periodic"
        )

    def checked(self, search: Callable[[], Fitted]) -> Fitted:
        """The search's table. It is searched for again whenever a check finds a new feature."""
        while True:
            try:
                fitted = search()
                if not (self.task.is_named or self.task.max_calls):
                    x = np.random.default_rng(self._surveys_left).uniform(
                        self.task.low, self.task.high, _FINAL_CHECKS
                    )
                    self._truth(x, fitted.max_error)
                return fitted
            except _Overlooked as overlooked:
                self._explorer.add_checks(overlooked.args[0])
                self._take_survey()

    def problem(self, degree: int, open_ended: bool = False) -> Problem:
        """With `open_ended`, a jump at the domain's very end is left to a piece of its own."""
        survey = self.survey
        if self.jumps_at_end and not open_ended:
            survey = replace(survey, breaks=survey.breaks[:-1])
        # Without origins, only a line, which is rounded once, is sure never to step back.
        most = (
            1
            if self.task.modes.arithmetic.is_hardware and self.task.monotone
            else _MAX_USEFUL_DEGREE
        )
        problem = Problem(survey, min(degree, most), self.task.metric, self.shape, self.weight)
        return self._exact_below(problem, self._tol or np.inf)

    def forbidden_jump(self) -> float:
        """f's largest jump, between periods too, if the table must be continuous."""
        if self.shape.smooth < 0:
            return 0.0
        sides = np.array([np.nextafter(self.survey.breaks, -np.inf), self.survey.breaks])
        if self.task.modes.outside == "periodic":
            sides = np.column_stack(
                [sides[:, sides[1] < self.task.high], self.task.measured_range(FORMATS["float64"])]
            )
        before, after = self.survey.truth(sides)
        return float(
            (
                np.abs(after - before)
                * self.task.reported.factors(np.maximum(abs(before), abs(after)))
            ).max(initial=0)
        )

    def refuse_format(self, form: Format) -> str | None:
        """Why a table of this dtype is out of the question, if it is."""
        low, high = self.task.low, self.task.high
        if max(-low, high) > form.largest:
            return f"the domain ({low}, {high}) reaches beyond {form.name}'s range"
        if form.up(low) > high:
            return f"the domain ({low}, {high}) holds no {form.name} number"
        if self.survey.largest > form.largest:
            return f"|f| reaches {self.survey.largest:.3g}, beyond {form.name}'s range"
        return None

    def default_formats(self) -> list[Format]:
        """float32 and float64, or only the latter where float32 cannot tell x or f apart."""
        single, double = FORMATS["float32"], FORMATS["float64"]
        low, high = self.task.low, self.task.high
        too_small = single.least_normal / single.roundoff
        if (
            self.refuse_format(single)
            or high - low < max(64 * single.roundoff * max(-low, high), too_small)
            or 0 < self.survey.largest < too_small
            or (single.nearest(self.task.exact_at) != self.task.exact_at).any()
        ):
            return [double]
        return [single, double]

    def best_fit(self, pieces: int, degree: int, forms: list[Format]) -> Fitted:
        """The best table in the first of `forms` whose range can hold its coefficients."""
        scale = 1.0 if self.task.reported.relative else self.survey.largest
        for form in forms:
            fitted = self.fit(pieces, degree, form)
            rounding = _MAX_ROUNDINGS * form.roundoff * scale
            if fitted.max_error <= 2 * fitted.ideal_error + rounding + 4 * self.survey.noise:
                break
        if self.task.max_calls and self.survey.doubt > max(
            fitted.max_error / 2, 1e4 * RESOLVED * scale
        ):
            raise self.sampler.too_few_calls(
                f" for this table: it is known only to {self.survey.doubt:.2g}"
            )
        return fitted

    def fit(self, pieces: int, degree: int, form: Format, enough: float = 0.0) -> Fitted:
        """The best table of this size, or a quicker one whose pieces err by `enough` at most."""
        self.progress.stage = f"placing {pieces} pieces of degree {degree}"
        try:
            return self.fit_on(self._points(pieces, degree, form, enough), degree, form, pieces)
        except Conflict:
            # Pins crowd one piece, or lie in a tail. A point beside each one parts them.
            pinned = np.array([pin.x for pin in self.shape.pins])
            extra = np.where(pinned > 0, form.after(pinned), pinned)
            extra = extra[(self.task.low < extra) & (extra < self.task.high)]
            if not (
                self.task.free_points and 0 < extra.size <= pieces - self.task.min_pieces(degree)
            ):
                raise
            points = np.union1d(self._points(pieces - extra.size, degree, form, enough), extra)
            return self.fit_on(points, degree, form, pieces)

    def fit_on(self, points: Floats, degree: int, form: Format, max_pieces: int) -> Fitted:
        """The best table on these points. The unit may move them, and has `max_pieces` exactly."""
        task, shape = self.task, self.shape
        problem = self.problem(degree, open_ended=points[-2] == points[-1])
        zeros = [pin.x for pin in shape.pins if pin.zeros]
        keep = np.append(self.survey.breaks, zeros) if isinstance(task.partition, str) else points
        for zero in zeros if isinstance(task.partition, str) else ():
            # A piece that ends just short of a zero would have its rounding magnified there.
            i = np.abs(points - zero).argmin()
            if 0 < i < points.size - 1 and abs(points[i] - zero) < 0.02 * (
                points[i + 1] - points[i - 1]
            ):
                points = np.where(points == points[i], zero, points)
        if (
            shape.smooth >= 0 or shape.direction
        ):  # pieces must meet at the points as they are stored
            stored = (
                form.nearest(points)
                if task.modes.arithmetic.is_hardware
                else round_points(points, keep, problem.degree, form)
            )
            points = np.hstack([points[0], stored[1:-1], points[-1]]).clip(task.low, task.high)
        effort = FINAL if points.size <= _MAX_FINE_PIECES else SEARCH
        pieces = problem.solve_shaped(points, effort)
        if (
            exact := self._exact_below(problem, self._peak_errors(problem, pieces).max())
        ) is not problem:
            problem, pieces = exact, exact.solve_shaped(points, effort)
        peaks = self._peak_errors(problem, pieces)

        if task.modes.arithmetic.is_hardware:
            self.progress.stage = f"searching {form.name} coefficients"
            definition = unit_definition(task, problem, pieces, max_pieces, form)
        else:
            harmless = 0.004 * (peaks.min() if self.weight else peaks.max())
            definition = wide_definition(
                pieces, form, task.modes, shape, task.reported, keep, harmless
            )
        padding = ((0, 0), (degree - problem.degree, 0))
        definition = replace(definition, coeffs=np.pad(definition.coeffs, padding))
        error, where = self._measure(definition, problem, float(peaks.max()))
        return Fitted(definition, error + self.survey.doubt, where, float(peaks.max()))

    def curve(self, definition: Definition) -> Curve:
        """Samples of f for the table to keep, so that it can plot its error without keeping f."""
        task = self.task
        x = plot_inputs(definition, (task.low, task.high) if self.shape.tails[0] is None else None)
        x = x[
            (task.low <= x) & (x <= task.measured_range(FORMATS["float64"])[1]) & (x <= task.high)
        ]
        return Curve(x, self.survey.truth(x), self.weight(x) if self.weight else None)

    def _points(self, pieces: int, degree: int, form: Format, enough: float) -> Floats:
        task = self.task
        if not isinstance(task.partition, str):
            return task.partition
        if not task.free_points:
            return uniform_points(self.problem(degree), pieces)
        if self.jumps_at_end and pieces > 1 and self.shape.smooth < 0:
            problem = self.problem(degree, open_ended=True)
            return np.append(optimal_points(problem, pieces - 1, form.roundoff, enough), task.high)
        return optimal_points(self.problem(degree), pieces, form.roundoff, enough)

    def _peak_errors(self, problem: Problem, pieces: Pieces) -> Floats:
        if problem.metric.relative == self.task.reported.relative:
            return problem.peak_errors(pieces)
        return np.asarray(problem.peak_errors(pieces) / np.abs(pieces.end_values()).min(axis=1))

    def _exact_below(self, problem: Problem, error: float) -> Problem:
        """The problem with f in place of its copy, if an error this small can tell them apart."""
        survey = problem.survey
        if survey.function is survey.truth or error > 1000 * self._blur:
            return problem
        return replace(problem, survey=replace(survey, function=survey.truth))

    def _truth(self, x: Floats, error: float) -> Floats:
        """f at x. Raises _Overlooked where its copy is off by enough to matter at this error."""
        survey = self.survey
        y = survey.truth(x)
        misses = np.abs(y - survey.function(x)) * self.task.metric.factors(y)
        missed = misses > max(0.01 * error, 100 * self._blur)
        if self._surveys_left and missed.any():
            raise _Overlooked(x[missed])
        return y

    def _measure(self, definition: Definition, problem: Problem, ideal_error: float) -> Measurement:
        """The largest error for x in the table's dtype and, if it takes that too, in float64."""
        self.progress.stage = "measuring the error"
        task, survey = self.task, problem.survey
        points = np.union1d(
            definition.points.astype(np.float64).clip(task.low, task.high), survey.ends
        )
        landmarks = survey.landmarks
        for pin in (pin for pin in self.shape.pins if pin.zeros):
            steps = (task.high - task.low) * np.geomspace(1e-30, 1e-2, 64)
            landmarks = np.union1d(landmarks, pin.x + np.append(-steps, steps)).clip(
                task.low, task.high
            )
        # A name is cheap, and is also measured beyond the survey.
        function = self.sampler if task.is_named else survey.function
        truth = self.sampler if task.is_named else lambda x: self._truth(x, ideal_error)
        forms = input_formats(definition)
        return max(
            Gauge(
                definition,
                form,
                *task.measured_range(form),
                task.reported.relative,
                function,
                truth,
            ).measure(points, landmarks, ideal_error)
            for form in dict.fromkeys([forms[0], forms[-1]])
        )
