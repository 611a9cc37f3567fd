"""One function, surveyed once, and tables for it at any number of pieces, degree and dtype."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pypace._io.plot import Curve, plot_inputs
from pypace._spec.definition import Definition
from pypace._spec.floats import FORMATS, Format
from pypace.fitting._column import Column, Overlooked
from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import FINAL, SEARCH, Problem
from pypace.fitting._progress import Progress
from pypace.fitting._rounding import round_points
from pypace.fitting._shape import Conflict
from pypace.fitting._shaping import solve_shaped
from pypace.fitting._storing import stacked, wide_definitions
from pypace.fitting._task import Task
from pypace.fitting._types import Floats
from pypace.fitting.hardware import unit_definition
from pypace.fitting.partition.choose import optimal_points, uniform_points
from pypace.fitting.survey.explore import Survey
from pypace.fitting.survey.panels import RESOLVED
from pypace.fitting.survey.sampler import Sampler
from pypace.fitting.survey.source import Source
from pypace.fitting.survey.weight import sample_weight

_MAX_USEFUL_DEGREE = 40  # Higher powers of x lose more to rounding than they gain.
_MAX_FINE_PIECES = 2048
_MAX_ROUNDINGS = 1024  # An error of more roundings is due to overflow or underflow.
_FINAL_CHECKS = 8192
_BLURS = 1000  # For an error below this many times the survey's blur, f's copy is too rough.


@dataclass(frozen=True)
class Fitted:
    definition: Definition
    max_error: float
    where: float
    """The input that has the largest error."""
    ideal_error: float
    """The error before any rounding."""

    @property
    def pieces(self) -> int:
        return int(self.definition.coeffs.shape[0])


class Fitter:
    """Makes tables for a task. `form` and `tol` are those that the user gave, if any."""

    def __init__(
        self, task: Task, progress: Progress, form: Format | None, tol: float | None
    ) -> None:
        self.task, self.progress, self._tol = task, progress, tol
        domain = task.low, task.high
        self.weight = task.weight and sample_weight(Source(task.weight, "weight", domain, progress))
        self.source = source = Source(task.function, "f", domain, progress, task.max_calls)
        if source.value_shape and task.modes.arithmetic.is_hardware:
            raise ValueError(
                f"f gives values of shape {source.value_shape}, but the hardware unit is scalar"
            )
        self.columns = [Column(task, Sampler(source, k), form, tol) for k in range(source.columns)]
        self._merge_columns()
        if task.max_calls and tol and self.survey.doubt > 0.8 * tol:
            raise source.too_few_calls(
                f" to tol={tol:g}: it is known only to {self.survey.doubt:.2g}"
            )

    def checked(self, search: Callable[[], Fitted]) -> Fitted:
        """The search's table. It is searched for again whenever a check finds a new feature."""
        rng, task = np.random.default_rng(0), self.task
        while True:
            with suppress(Overlooked):
                fitted = search()
                if not (task.is_named or task.max_calls):
                    x = rng.uniform(task.low, task.high, _FINAL_CHECKS)
                    for column in self.columns:
                        column.truth(x, fitted.max_error)
                return fitted
            self._merge_columns()

    def problem(self, degree: int, open_end: bool = False) -> Problem:
        """With `open_end`, a jump at the domain's very end is left to a piece of its own."""
        task, surveys = self.task, self._surveys
        # Without origins, only a line, which is rounded once, is sure never to step back.
        most = 1 if task.modes.arithmetic.is_hardware and task.monotone else _MAX_USEFUL_DEGREE
        return Problem(
            self.survey,
            min(degree, most),
            task.metric,
            self.shape,
            self.weight,
            columns=tuple(zip(surveys, (c.shape for c in self.columns), strict=True))
            if len(surveys) > 1
            else (),
            open_end=open_end or task.modes.outside == "periodic",
            exact=(self._tol or np.inf) < _BLURS * self.survey.blur,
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
            raise self.source.too_few_calls(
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
        task, problem = self.task, self.problem(degree, open_end=points[-2] == points[-1])
        points, keep = self._settled(points, problem.degree, form)
        effort = FINAL if points.size <= _MAX_FINE_PIECES else SEARCH
        pieces = [solve_shaped(column, points, effort) for column in problem.split()]
        peaks = self._peak_errors(problem, pieces)
        if not problem.exact and peaks.max() < _BLURS * self.survey.blur:
            problem = replace(problem, exact=True)
            pieces = [solve_shaped(column, points, effort) for column in problem.split()]
            peaks = self._peak_errors(problem, pieces)

        if task.modes.arithmetic.is_hardware:
            self.progress.stage = f"searching {form.name} coefficients"
            definitions = [unit_definition(task, problem, pieces[0], max_pieces, form)]
        else:
            harmless = 0.004 * (peaks.min() if self.weight else peaks.max())
            shapes = [column.shape for column in self.columns]
            definitions = wide_definitions(
                pieces, form, task.modes, shapes, task.reported, keep, harmless
            )
        self.progress.stage = "measuring the error"
        error, where = max(
            column.measure(definition, float(peaks.max()), problem.exact)
            for column, definition in zip(self.columns, definitions, strict=True)
        )
        padding = ((0, 0), (degree - problem.degree, 0))
        definitions = [replace(d, coeffs=np.pad(d.coeffs, padding)) for d in definitions]
        return Fitted(
            stacked(definitions, self.source.value_shape), error, where, float(peaks.max())
        )

    def curve(self, definition: Definition) -> Curve:
        """Samples of f for the table to keep, so that it can plot its error without keeping f."""
        task, shape = self.task, self.source.value_shape
        x = plot_inputs(definition, (task.low, task.high) if self.shape.tails[0] is None else None)
        x = x[(task.low <= x) & (x <= min(task.high, task.measured_range(FORMATS["float64"])[1]))]
        y = np.column_stack([column.survey.truth(x) for column in self.columns])[
            :, : math.prod(shape)
        ]
        return Curve(x, y.reshape(x.shape + shape), self.weight(x) if self.weight else None)

    def _merge_columns(self) -> None:
        """Gather what the search for the shared points must know of all columns."""
        task, surveys = self.task, [column.survey for column in self.columns]
        # A jump at the very end needs a piece of its own, unless the next period begins there.
        self.jumps_at_end = task.modes.outside != "periodic" and any(
            task.high in s.breaks for s in surveys
        )
        marks = self.weight.landmarks() if self.weight else np.zeros(0)
        self._surveys: list[Survey] = [
            replace(
                s, landmarks=np.union1d(s.landmarks, marks), breaks=s.breaks[s.breaks < task.high]
            )
            for s in surveys
        ]
        self.survey = replace(
            surveys[0],
            landmarks=np.unique(np.concatenate([s.landmarks for s in self._surveys])),
            breaks=np.unique(np.concatenate([s.breaks for s in self._surveys])),
            largest=max(s.largest for s in surveys),
            noise=max(s.noise for s in surveys),
            blur=max(s.blur for s in surveys),
            doubt=max(s.doubt for s in surveys),
        )
        self.shape = self.columns[0].shape

    def _points(self, pieces: int, degree: int, form: Format, enough: float) -> Floats:
        task = self.task
        if not isinstance(task.partition, str):
            return task.partition
        if not task.free_points:
            return uniform_points(self.problem(degree), pieces)
        if self.jumps_at_end and pieces > 1 and self.shape.smooth < 0:
            problem = self.problem(degree, open_end=True)
            return np.append(optimal_points(problem, pieces - 1, form.roundoff, enough), task.high)
        return optimal_points(self.problem(degree), pieces, form.roundoff, enough)

    def _settled(self, points: Floats, degree: int, form: Format) -> tuple[Floats, Floats]:
        """The points with the small moves that the shape needs, and those that must be exact."""
        task, keep = self.task, points
        if isinstance(task.partition, str):
            zeros = [pin.x for column in self.columns for pin in column.shape.pins if pin.zeros]
            keep = np.append(self.survey.breaks, zeros)
            # The tail must begin within the bounds.
            if (tail := self.shape.tails[1]) and tail.slope:
                start = form.up((self.shape.bounds[0] - tail.intercept) / tail.slope)
                points = np.hstack([points[:-2], np.fmax(points[-2], start), points[-1]])
            for zero in zeros:  # A piece that ends just short of a zero has its rounding magnified.
                i = np.abs(points - zero).argmin()
                if 0 < i < points.size - 1 and abs(points[i] - zero) < 0.02 * (
                    points[i + 1] - points[i - 1]
                ):
                    points = np.where(points == points[i], zero, points)
        if self.shape.smooth >= 0 or self.shape.direction:  # Pieces must meet at the stored points.
            hardware = task.modes.arithmetic.is_hardware
            stored = form.nearest(points) if hardware else round_points(points, keep, degree, form)
            points = np.hstack([points[0], stored[1:-1], points[-1]]).clip(task.low, task.high)
            if task.free_points and self.shape.smooth >= 0:
                points = np.unique(points)
        return points, keep

    def _peak_errors(self, problem: Problem, pieces: list[Pieces]) -> Floats:
        """Each piece's error before rounding, in the terms of `max_error`."""
        peaks = np.max(
            [c.peak_errors(p) for c, p in zip(problem.split(), pieces, strict=True)], axis=0
        )
        if problem.metric.relative != self.task.reported.relative:
            peaks /= np.abs(pieces[0].end_values()).min(axis=1)
        return np.asarray(peaks)
