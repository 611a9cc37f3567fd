"""One function, surveyed once, and tables for it at any number of pieces, degree and dtype."""

from dataclasses import dataclass, replace

import numpy as np

from pypace._io.plot import Curve, plot_inputs
from pypace._spec.definition import Definition
from pypace._spec.dtypes import holder
from pypace._spec.floats import FORMATS, Format
from pypace._spec.modes import Modes
from pypace.fitting._continuous import Continuous
from pypace.fitting._measure import Gauge
from pypace.fitting._problem import FINAL, SEARCH, Pieces, Problem
from pypace.fitting._progress import Progress
from pypace.fitting._rounding import local_form, plain_form, round_points
from pypace.fitting._survey import survey
from pypace.fitting._target import Target
from pypace.fitting._task import Task
from pypace.fitting._types import Floats
from pypace.fitting.hardware import unit_definition
from pypace.fitting.partition.choose import optimal_points, uniform_points

_MAX_USEFUL_DEGREE = 40  # powers of x lose more to rounding beyond this than they gain
_MAX_FINE_PIECES = 2048
_MAX_ROUNDINGS = 1024  # an error beyond this many is due to overflow or underflow


@dataclass(frozen=True)
class Fitted:
    definition: Definition
    max_error: float
    where: float
    ideal_error: float  # before any rounding

    @property
    def pieces(self) -> int:
        return int(self.definition.coeffs.shape[0])


class Fitter:
    def __init__(self, task: Task, progress: Progress) -> None:
        self.task = task
        self.progress = progress
        self.target = Target(task.function, task.low, task.high, progress)
        self.survey = survey(self.target, task.metric.relative)
        breaks = self.survey.breaks
        self.jumps_at_end = bool(breaks.size and breaks[-1] == task.high)

    def problem(self, degree: int, open_ended: bool = False) -> Problem:
        """With `open_ended`, a jump at the domain's very end is left to a piece of its own."""
        found = self.survey
        if self.jumps_at_end and not open_ended:
            found = replace(found, breaks=found.breaks[:-1])
        degree = min(degree, _MAX_USEFUL_DEGREE)
        return Problem(self.target, found, degree, self.task.metric, self.task.tails)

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
        ):
            return [double]
        return [single, double]

    def best_fit(self, pieces: int, degree: int, forms: list[Format]) -> Fitted:
        """In the first of `forms`, unless its range cannot hold the coefficients."""
        scale = 1.0 if self.task.metric.relative else self.survey.largest
        for form in forms:
            fitted = self.fit(pieces, degree, form)
            rounding = _MAX_ROUNDINGS * form.roundoff * scale
            if fitted.max_error <= 2 * fitted.ideal_error + rounding + 4 * self.survey.noise:
                break
        return fitted

    def fit(self, pieces: int, degree: int, form: Format, enough: float = 0.0) -> Fitted:
        """The best table of this size, or a quicker one whose pieces err by `enough` at most."""
        task = self.task
        self.progress.stage = f"placing {pieces} pieces of degree {degree}"
        problem, roundoff = self.problem(degree), form.roundoff
        if not isinstance(task.partition, str):
            points = task.partition
        elif task.partition == "uniform":
            points = uniform_points(problem, pieces)
        elif task.continuous:
            points = optimal_points(
                problem, pieces, roundoff, enough, self._continuous(problem).errors
            )
        elif self.jumps_at_end and pieces > 1:
            points = optimal_points(
                self.problem(degree, open_ended=True), pieces - 1, roundoff, enough
            )
            points = np.append(points, task.high)
        else:
            points = optimal_points(problem, pieces, roundoff, enough)
        return self.fit_on(points, degree, form, pieces)

    def fit_on(self, points: Floats, degree: int, form: Format, max_pieces: int) -> Fitted:
        """The best table on these points. The unit may move them, and has `max_pieces` exactly."""
        task = self.task
        problem = self.problem(degree, open_ended=points[-2] == points[-1])
        effort = FINAL if points.size <= _MAX_FINE_PIECES else SEARCH
        if task.continuous:
            pieces = self._continuous(problem).solve(points, effort)
        else:
            pieces = problem.solve(points[:-1], points[1:], effort)
        ideal_error = float(problem.peak_errors(pieces).max())
        if task.arithmetic.is_hardware:
            self.progress.stage = f"searching {form.name} coefficients"
            definition = unit_definition(task, problem, pieces, max_pieces, form)
            points = np.union1d(points, definition.points.clip(task.low, task.high))
        else:
            definition = self._wide_definition(problem, pieces, form)
        padding = ((0, 0), (degree - problem.degree, 0))
        definition = replace(definition, coeffs=np.pad(definition.coeffs, padding))

        self.progress.stage = "measuring the error"
        gauge = Gauge(definition, self.target.on(*task.measured_range(form)), task.metric.relative)
        found = gauge.measure(points, self.survey.landmarks, ideal_error)
        error = found.error
        if not task.arithmetic.is_hardware and form.bits > 16 and error < ideal_error:
            # Wider inputs fall between those of the dtype, and meet the pieces' own error.
            error = ideal_error if ideal_error > 16 * problem.rounding else error
        return Fitted(definition, error, found.where, ideal_error)

    def curve(self, definition: Definition) -> Curve:
        """Samples of f for the table to keep, so that it can plot its error without keeping f."""
        task = self.task
        x = plot_inputs(definition, (task.low, task.high) if task.tails[0] is None else None)
        x = x[(task.low <= x) & (x <= task.high)]
        return Curve(x, self.target(x))

    def _continuous(self, problem: Problem) -> Continuous:
        return Continuous(problem, exact_ends=self.task.reduction is not None)

    def _wide_definition(self, problem: Problem, pieces: Pieces, form: Format) -> Definition:
        task = self.task
        if task.reduction == "exp" and form.name == "float32":
            # So near zero, origins would gain half an ulp and slow softmax down.
            coeffs, origins = plain_form(problem, pieces, form), None
        else:
            coeffs, origins = local_form(problem, pieces, form)
        points = np.append(pieces.low, task.high)
        keep = self.survey.breaks if isinstance(task.partition, str) else points
        if task.outside == "periodic":
            keep = np.append(keep, [task.low, task.high])
        if task.tails[0] is not None:
            points[[0, -1]] = -np.inf, np.inf
        stored_points = round_points(points, keep, problem.degree, form)
        stored_coeffs = coeffs.astype(holder(form.name))
        modes = Modes(task.outside, task.reduction)
        return Definition(stored_coeffs, stored_points, origins, form.name, modes)
